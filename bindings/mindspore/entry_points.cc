// CANN's runtime: devices, streams, events and copies.
#include "bindings/mindspore/entry_points.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bindings/mindspore/runtime.h"
#include "simulator/session.h"

namespace dryrun::cann {
namespace {

constexpr int kSuccess = 0;
constexpr int kInternalError = 500000;
constexpr int kReportTimeout = 107012;
constexpr int kQueueEmpty = 207013;
constexpr uint32_t kCardsPerHost = 8;

thread_local std::string recent_error;

intptr_t Succeed() { return kSuccess; }

intptr_t SucceedBlindly(const char* name) {
  if (const std::shared_ptr<Simulator> simulator = CurrentSimulator()) {
    simulator->AddNote("unknown_cann_function", Severity::kWarning,
                       absl::StrCat("MindSpore called CANN's ", name,
                                    ", which a dry run does not know. It was answered with success "
                                    "and did nothing, so the figures may be wrong."));
  }
  return kSuccess;
}

void* AsPointer(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// For objects of which MindSpore needs only that they are distinct.
void* NewHandle() {
  static std::atomic<Address> next = kFirstHandle;
  return AsPointer(++next);
}

int CreateHandle(void** handle) {
  *handle = NewHandle();
  return kSuccess;
}

template <typename T, int kValue>
int Answer(T* result) {
  *result = kValue;
  return kSuccess;
}

template <typename T, int kValue>
int AnswerAbout(void* /*handle*/, T* result) {
  return Answer<T, kValue>(result);
}

// MindSpore's polling threads would otherwise spin.
template <int kResult>
int WaitInVain() {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return kResult;
}

int TakeAddresses(void** start, size_t size) {
  static std::atomic<Address> next = kFirstDeviceAddress;
  *start = AsPointer(next.fetch_add(RoundUp(static_cast<Bytes>(size), kGiB)));
  return kSuccess;
}

int Copy(void* destination, size_t /*capacity*/, const void* source, size_t size) {
  if (size > 0) Runtime::Get().Copy(destination, source, static_cast<Bytes>(size));
  return kSuccess;
}

int Fill(void* destination, size_t /*capacity*/, int value, size_t size) {
  const auto address = reinterpret_cast<Address>(destination);
  if (address < kFirstDeviceAddress) {
    std::memset(destination, value, size);
  } else {
    Runtime::Get().Fill(address, static_cast<std::byte>(value), static_cast<Bytes>(size));
  }
  return kSuccess;
}

void AddMemoryCalls(EntryPoints& calls) {
  for (const char* name : {"aclrtMalloc", "aclrtMallocAlign32", "aclrtReserveMemAddress"}) {
    calls.Add(name, TakeAddresses);
  }
  for (const char* name : {"aclrtMemcpy", "aclrtMemcpyAsync"}) calls.Add(name, Copy);
  for (const char* name : {"aclrtMemset", "aclrtMemsetAsync"}) calls.Add(name, Fill);
  calls.Add(
      "aclrtGetMemInfo", +[](int /*kind*/, size_t* free, size_t* total) {
        *free = *total = Runtime::Get().settings().own_pool_limit.value_or(Bytes{1} << 55);
        return kSuccess;
      });
  calls.Add(
      "aclrtMallocHost", +[](void** start, size_t size) {
        *start = std::malloc(size);
        return *start == nullptr ? kInternalError : kSuccess;
      });
  calls.Add(
      "aclrtFreeHost", +[](void* start) {
        std::free(start);
        return kSuccess;
      });
}

void AddRuntimeCalls(EntryPoints& calls) {
  for (const char* name :
       {"aclrtCreateContext", "aclrtGetCurrentContext", "aclrtCreateEventWithFlag",
        "aclrtCreateEventExWithFlag", "aclrtCreateStream", "aclrtCreateStreamWithConfig",
        "aclrtMallocPhysical"}) {
    calls.Add(name, CreateHandle);
  }
  for (const char* name :
       {"aclrtAllocatorCreateDesc", "aclopCreateAttr", "aclprofCreateConfig", "acltdtCreateChannel",
        "acltdtCreateChannelWithCapacity", "acltdtCreateDataItem", "acltdtCreateDataset"}) {
    calls.Add(name, NewHandle);
  }
  calls.Add("aclrtGetDeviceCount", Answer<uint32_t, kCardsPerHost>);
  calls.Add("aclrtGetDevice", Answer<int32_t, 0>);
  // Events have always happened, and streams are always idle.
  calls.Add("aclrtQueryEventStatus", AnswerAbout<int32_t, 1>);
  calls.Add("aclrtStreamQuery", AnswerAbout<int32_t, 0>);
  calls.Add("aclrtEventElapsedTime", Answer<float, 1>);
  calls.Add("acltdtQueryChannelSize", AnswerAbout<size_t, 0>);
  calls.Add("acltdtReceiveTensor", WaitInVain<kQueueEmpty>);
  calls.Add("aclrtProcessReport", WaitInVain<kReportTimeout>);
  calls.Add(
      "aclrtLaunchCallback", +[](void (*callback)(void*), void* argument) {
        callback(argument);
        return kSuccess;
      });
  calls.Add("aclGetRecentErrMsg", +[] { return recent_error.c_str(); });
  calls.Add(
      "aclrtGetSocName", +[] {
        static const auto* const name = new std::string(Runtime::Get().settings().product_name);
        return name->c_str();
      });
}

// These have the layouts of ge::AscendString and ge::Operator, whose destructors are inline.
struct EmptyString {
  std::shared_ptr<void> text;
};

struct EmptyOperator {
  void* virtual_table = nullptr;
  std::shared_ptr<void> implementation;
};

[[noreturn]] void RefuseGraphEngine() {
  throw std::runtime_error(
      "a dry run cannot use MindSpore's GE backend (jit_level O2); use the default ms_backend");
}

// The plugin registers operators with the graph engine even when it never runs a graph there.
void AddGraphEngineCalls(EntryPoints& calls) {
  calls.Add(
      "_ZN2ge13StatusFactory8InstanceEv", +[] {
        static auto* const descriptions = new std::map<uint32_t, std::string>;
        return descriptions;
      });
  calls.Add("_ZN2ge12AscendStringC1EPKc", +[](EmptyString* string) { std::construct_at(string); });
  calls.Add("_ZNK2ge12AscendString9GetStringEv", +[] { return ""; });
  calls.Add("_ZN2ge15OperatorFactory9IsExistOpEPKc", +[] { return true; });
  calls.Add("_ZN2ge15OperatorFactory14CreateOperatorEPKcS2_", +[] { return EmptyOperator{}; });
}

bool NeedsGraphEngine(absl::string_view name) {
  return absl::StartsWith(name, "_ZN2ge7SessionC") || absl::StartsWith(name, "_ZN2ge5GraphC") ||
         absl::StartsWith(name, "_ZN2ge8OperatorC");
}

const EntryPoints& GetEntryPoints() {
  static const EntryPoints* const all = [] {
    auto* calls = new EntryPoints;
    calls->Add("dryrunSucceed", Succeed);
    calls->Add("dryrunUnknown", SucceedBlindly);
    AddMemoryCalls(*calls);
    AddRuntimeCalls(*calls);
    AddGraphEngineCalls(*calls);
    AddOperatorCalls(*calls);
    AddInterceptions(*calls);
    return calls;
  }();
  return *all;
}

}  // namespace

void* FindEntryPoint(const char* name) {
  const auto& by_name = GetEntryPoints().by_name();
  if (const auto found = by_name.find(name); found != by_name.end()) return found->second;
  if (void* collective = FindCollective(name)) return collective;
  return NeedsGraphEngine(name) ? reinterpret_cast<void*>(RefuseGraphEngine) : nullptr;
}

std::vector<std::string> EntryPointNames() {
  std::vector<std::string> names;
  for (const auto& [name, function] : GetEntryPoints().by_name()) names.push_back(name);
  return names;
}

int ErrorCode(const absl::Status& status) {
  if (status.ok()) return kSuccess;
  recent_error = std::string(status.message());
  return kInternalError;
}

}  // namespace dryrun::cann
