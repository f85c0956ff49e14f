// Functions of MindSpore itself that the virtual CANN takes the place of, by being loaded first.
// python/dryrun/mindspore/cann_library.py checks that the installed release has each mangled name.
#include <dlfcn.h>

#include <array>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bindings/mindspore/entry_points.h"
#include "bindings/mindspore/runtime.h"
#include "tracing/status.h"

namespace dryrun::cann {
namespace {

// Each method, and the thunk by which a call through its virtual base reaches it.
constexpr std::array kAllocateNames = {
    "_ZN9mindspore6device22AbstractDynamicMemPool14AllocTensorMemEmbbj",
    "_ZTv0_n48_N9mindspore6device22AbstractDynamicMemPool14AllocTensorMemEmbbj"};
constexpr std::array kFreeNames = {
    "_ZN9mindspore6device22AbstractDynamicMemPool13FreeTensorMemERKPv",
    "_ZTv0_n64_N9mindspore6device22AbstractDynamicMemPool13FreeTensorMemERKPv"};

template <typename Function>
Function* OriginalOf(Function* /*replacement*/, const char* name) {
  constexpr const char* kLibrary = "libmindspore_memory_pool.so";
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
  // A null handle would search the whole process, and find the replacement itself.
  void* original = library == nullptr ? nullptr : dlsym(library, name);
  if (original == nullptr) {
    throw std::runtime_error(absl::StrCat("a dry run needs ", name, " from MindSpore's ", kLibrary,
                                          library == nullptr ? ", which is not loaded" : ""));
  }
  return reinterpret_cast<Function*>(original);
}

template <int kWay>
void Free(void* pool, void* const& start) {
  static auto* const original = OriginalOf(Free<kWay>, kFreeNames[kWay]);
  Runtime::Get().Free(reinterpret_cast<Address>(start));
  original(pool, start);
}

// The pools of host memory are of the same class.
template <int kWay>
void* Allocate(void* pool, size_t size, bool persistent, bool recycle, uint32_t stream) {
  static auto* const original = OriginalOf(Allocate<kWay>, kAllocateNames[kWay]);
  void* start = original(pool, size, persistent, recycle, stream);
  const auto address = reinterpret_cast<Address>(start);
  if (address < kFirstDeviceAddress) return start;
  const absl::Status status =
      Runtime::Get().Allocate(address, static_cast<Bytes>(size), persistent, StreamId{stream});
  if (status.ok()) return start;
  Free<kWay>(pool, start);
  if (!absl::IsResourceExhausted(status)) ThrowIfError(status);
  return nullptr;
}

constexpr const char* kIsDisabledName = "_ZN9mindspore6memory8mem_pool20IsDisableAllocConfigERKSs";

// A pool that only hands out addresses is quickest without VMM. Setting MS_ALLOC_CONF would do, but
// MindSpore echoes it to standard output. Its std::string is a pointer to the characters.
bool IsDisabled(const char* const& key) {
  static auto* const original = OriginalOf(IsDisabled, kIsDisabledName);
  const bool unlimited = !Runtime::Get().settings().own_pool_limit;
  return (unlimited && absl::string_view(key) == "enable_vmm") || original(key);
}

// A broadcast or a receive has one buffer, which a count follows.
int Communicate(void* /*adapter*/, Address first, Address second) {
  Runtime::Get().Receive(second >= kFirstDeviceAddress ? second : first, first);
  return 0;
}

struct SendOrReceive {
  int receives;
  Address buffer;
  uint64_t count;
  int type;
  uint32_t peer;
};

int CommunicateBatch(void* /*adapter*/, const SendOrReceive* items, uint32_t count) {
  for (const SendOrReceive& item : std::span(items, count)) {
    if (item.receives != 0) Runtime::Get().Receive(item.buffer, item.buffer);
  }
  return 0;
}

int DoNothing() { return 0; }

}  // namespace

void AddInterceptions(EntryPoints& entry_points) {
  entry_points.Add(kAllocateNames[0], Allocate<0>);
  entry_points.Add(kAllocateNames[1], Allocate<1>);
  entry_points.Add(kFreeNames[0], Free<0>);
  entry_points.Add(kFreeNames[1], Free<1>);
  entry_points.Add(kIsDisabledName, IsDisabled);
  // Any simulation level would make it write files into the current folder.
  entry_points.Add("_ZN9mindspore22EnableExecuteOrderDumpEv", +[] { return false; });
  // It gives null at any simulation level, which compiled graphs refuse.
  entry_points.Add(
      "_ZN9mindspore6device6ascend23AscendCollectiveCommLib16HcclCommunicatorERKSs",
      +[](void* library) { return library; });
}

void* FindCollective(absl::string_view name) {
  if (!absl::StartsWith(name, "_ZNK9mindspore4hccl11HcclAdapter")) return nullptr;
  if (absl::StrContains(name, "HcclBatch")) return reinterpret_cast<void*>(CommunicateBatch);
  const bool receives = !absl::StrContains(name, "HcclSend") && !absl::StrContains(name, "Barrier");
  return receives ? reinterpret_cast<void*>(Communicate) : reinterpret_cast<void*>(DoNothing);
}

}  // namespace dryrun::cann
