#include "bindings/torch/runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>

#include "bindings/torch/runtime/backend.h"

namespace dryrun::pytorch {
namespace {

// A seed and an offset, as the cards' Philox generators have.
class VirtualGenerator final : public c10::GeneratorImpl {
 public:
  explicit VirtualGenerator(c10::DeviceIndex index)
      : GeneratorImpl({GetBackend().type, index}, c10::DispatchKeySet(GetBackend().key)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(state_.data(), state.data(), sizeof(state_));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.data(), sizeof(state_));
    return state.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new VirtualGenerator(device().index());
    copy->state_ = state_;
    return copy;
  }

  std::array<uint64_t, 2> state_ = {c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator NewGenerator(c10::DeviceIndex index) {
  return at::make_generator<VirtualGenerator>(index);
}

const at::Generator& DefaultGenerator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < Simulator::kMaxDevices; ++i) all->push_back(NewGenerator(i));
    return all;
  }();
  return generators->at(index < 0 ? Resolve(index) : index);
}

at::Generator HostGeneratorFor(const std::optional<at::Generator>& given, c10::DeviceIndex index) {
  at::Generator source = given && given->defined() ? *given : DefaultGenerator(index);
  const std::scoped_lock lock(source.mutex());
  source.set_offset(source.get_offset() + 4);
  return at::detail::createCPUGenerator(c10::get_hash(source.current_seed(), source.get_offset()));
}

}  // namespace dryrun::pytorch
