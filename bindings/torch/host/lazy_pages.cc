#include "bindings/torch/host/lazy_pages.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "absl/container/node_hash_map.h"

namespace dryrun::pytorch {
namespace {

constexpr size_t kSmallestRegion = kMiB;
const size_t page_size = sysconf(_SC_PAGESIZE);

thread_local int ordinary_memory_guards = 0;

struct Tables {
  std::mutex mutex;
  absl::node_hash_map<const void*, HostRegion> regions;
  absl::flat_hash_map<std::string, std::weak_ptr<const Pattern>> patterns;
};

Tables& GetTables() {
  static auto* const tables = new Tables;
  return *tables;
}

// Without MAP_NORESERVE the kernel would refuse so much memory, and refuse to fork.
void* Map(void* at, size_t bytes, int flags, int file) {
  void* data = mmap(at, bytes, PROT_READ | PROT_WRITE,
                    flags | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0), file, 0);
  TORCH_CHECK(data != MAP_FAILED, "can't allocate memory: mapping ", bytes,
              " bytes on the host failed: ", c10::utils::str_error(errno),
              " (the limit may be vm.max_map_count)");
  return data;
}

void Release(void* data) {
  if (data != nullptr && reinterpret_cast<uintptr_t>(data) % page_size == 0) {
    Tables& tables = GetTables();
    std::unique_lock lock(tables.mutex);
    if (const auto region = tables.regions.extract(data)) {
      lock.unlock();
      munmap(data, region.mapped().bytes);
      return;
    }
  }
  c10::free_cpu(data);
}

class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes < kSmallestRegion || ordinary_memory_guards > 0) {
      data = c10::alloc_cpu(bytes);
    } else {
      data = Map(nullptr, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
      const std::scoped_lock lock(GetTables().mutex);
      GetTables().regions.emplace(data, HostRegion{static_cast<char*>(data), bytes});
    }
    return {data, data, Release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return Release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

Pattern::Pattern(std::string full_recipe, c10::ScalarType element_type, int64_t count)
    : recipe(std::move(full_recipe)),
      dtype(element_type),
      elements(count),
      file_(memfd_create("dryrun-pattern", MFD_CLOEXEC)) {
  TORCH_CHECK(file_ >= 0 && ftruncate(file_, static_cast<off_t>(bytes())) == 0,
              "cannot make a pattern for host weights: ", c10::utils::str_error(errno));
}

Pattern::~Pattern() { close(file_); }

std::shared_ptr<const Pattern> Pattern::Get(const std::string& recipe, c10::ScalarType dtype,
                                            int64_t elements,
                                            absl::FunctionRef<void(const at::Tensor&)> fill) {
  const std::string key = c10::str(recipe, " ", dtype, " ", elements);
  Tables& tables = GetTables();
  std::unique_lock lock(tables.mutex);
  if (std::shared_ptr<const Pattern> known = tables.patterns[key].lock()) return known;
  lock.unlock();
  const std::shared_ptr<const Pattern> pattern(new Pattern(key, dtype, elements));
  fill(pattern->Values());
  lock.lock();
  tables.patterns[key] = pattern;
  return pattern;
}

at::Tensor Pattern::Values() const {
  return at::from_blob(
      Map(nullptr, bytes(), MAP_SHARED, file_), {elements},
      [length = bytes()](void* data) { munmap(data, length); }, c10::TensorOptions(dtype));
}

HostRegion* HostRegion::Behind(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || tensor.layout() != c10::kStrided ||
      tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
      tensor.nbytes() < kSmallestRegion || tensor.is_conj() || tensor.is_neg() ||
      !tensor.is_non_overlapping_and_dense()) {
    return nullptr;
  }
  HostRegion* region = Behind(tensor.storage());
  return region != nullptr && region->bytes == tensor.nbytes() ? region : nullptr;
}

HostRegion* HostRegion::Behind(const c10::Storage& storage) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  const auto found =
      tables.regions.find(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  return found != tables.regions.end() ? &found->second : nullptr;
}

int64_t HostRegion::PatternElements(c10::ScalarType dtype) const {
  // Linux allows a process 65,530 mappings.
  constexpr size_t kMostRepeats = 32;
  const size_t elements = std::bit_ceil(bytes / c10::elementSize(dtype) / kMostRepeats);
  return std::clamp<int64_t>(static_cast<int64_t>(elements), 1 << 20, 1 << 24);
}

void HostRegion::Cover(std::shared_ptr<const Pattern> new_pattern) {
  pattern = std::move(new_pattern);
  covered = true;
  if (pattern == nullptr) {
    Map(data, bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    return;
  }
  for (size_t start = 0; start < bytes; start += pattern->bytes()) {
    Map(data + start, std::min(pattern->bytes(), bytes - start), MAP_PRIVATE, pattern->file_);
  }
}

std::vector<std::pair<size_t, size_t>> HostRegion::WrittenRanges() const {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  constexpr uint64_t kFileBacked = uint64_t{1} << 61;
  std::vector<uint64_t> pages((bytes + page_size - 1) / page_size);
  const auto length = static_cast<ssize_t>(pages.size() * sizeof(uint64_t));
  const auto offset =
      static_cast<off_t>(reinterpret_cast<uintptr_t>(data) / page_size * sizeof(uint64_t));
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  const bool known = file >= 0 && pread(file, pages.data(), length, offset) == length;
  close(file);
  if (!known) return {{0, bytes}};
  std::vector<std::pair<size_t, size_t>> ranges;
  for (size_t page = 0; page < pages.size(); ++page) {
    if ((pages[page] & kPresentOrSwapped) == 0 || (pages[page] & kFileBacked) != 0) continue;
    if (ranges.empty() || ranges.back().second != page * page_size)
      ranges.emplace_back(page * page_size, 0);
    ranges.back().second = std::min((page + 1) * page_size, bytes);
  }
  return ranges;
}

OrdinaryHostMemory::OrdinaryHostMemory() { ++ordinary_memory_guards; }
OrdinaryHostMemory::~OrdinaryHostMemory() { --ordinary_memory_guards; }

void InstallHostAllocator() {
  c10::SetCPUAllocator(new HostAllocator, /*priority=*/1);
  // A DataLoader may fork while its pinning thread allocates.
  const auto unlock = [] { GetTables().mutex.unlock(); };
  pthread_atfork([] { GetTables().mutex.lock(); }, unlock, unlock);
}

}  // namespace dryrun::pytorch
