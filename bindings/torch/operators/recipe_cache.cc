// Finds a call's Recipe by everything about its arguments that could change the recipe.
#include <ATen/Context.h>

#include <bit>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "bindings/torch/operators/recipe.h"
#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

// Bounds host memory when shapes never repeat, as in long generation.
constexpr size_t kMostRecipes = 50'000;

// 128 bits, so that a key can stand in for the arguments with no practical chance of a collision.
class Key {
 public:
  void Add(uint64_t word) {
    low_ = Mix(low_ ^ word, 0xdcb22ca68cb134ed);
    high_ = Mix(high_ + word, 0x9e3779b97f4a7c15);
  }

  std::pair<uint64_t, uint64_t> value() const { return {low_, high_}; }

 private:
  static uint64_t Mix(uint64_t word, uint64_t multiplier) {
    const absl::uint128 product = absl::uint128(word) * multiplier;
    return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
  }

  uint64_t low_ = 0x243f6a8885a308d3;
  uint64_t high_ = 0x13198a2e03707344;
};

void AddTensor(const at::Tensor& tensor, int argument, Call& call, Key& key) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!tensor.defined()) return key.Add(1);
  Buffer* buffer = BufferOf(tensor);
  const uint64_t bit = uint64_t{1} << (argument % 64);
  call.operands.push_back(
      {&tensor, buffer, argument, (call.op.overwritten & bit) == 0, (call.op.written & bit) != 0});
  const c10::Device device = impl.device();
  const auto format =
      buffer != nullptr && buffer->format ? 1 + static_cast<int>(*buffer->format) : 0;
  uint64_t traits = impl.dim();
  for (const int field : {static_cast<int>(tensor.scalar_type()), static_cast<int>(device.type()),
                          device.index() + 1, format, impl.is_wrapped_number() ? 1 : 0}) {
    traits = traits << 8 | static_cast<uint64_t>(field);
  }
  key.Add(traits);
  for (const int64_t size : impl.sizes()) key.Add(size);
  for (const int64_t stride : impl.strides()) key.Add(stride);
}

void AddValue(const c10::IValue& value, int argument, Call& call, Key& key) {
  if (value.isTensor()) return AddTensor(value.toTensor(), argument, call, key);
  if (value.isNone()) return key.Add(2);
  if (value.isInt()) {
    key.Add(3);
    return key.Add(value.toInt());
  }
  if (value.isDouble()) {
    key.Add(4);
    // A factor of 0 or 1 spares a kernel.
    const double number = value.toDouble();
    const bool matters = call.op.floats_set_shapes || number == 0 || number == 1;
    return key.Add(matters ? std::bit_cast<uint64_t>(number) : 1);
  }
  if (value.isBool()) return key.Add(value.toBool() ? 5 : 6);
  if (value.isList()) {
    key.Add(7 + (value.toListRef().size() << 8));
    for (const c10::IValue& element : value.toListRef()) AddValue(element, argument, call, key);
    return;
  }
  if (value.isGenerator())
    return key.Add(8 + (static_cast<int>(value.toGenerator().device().type()) << 8));
  if (value.isString()) return key.Add(absl::HashOf(value.toStringRef()));
  key.Add(absl::HashOf(c10::str(value)));
}

struct Cache {
  uint64_t generation = 0;
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, std::shared_ptr<const Recipe>> recipes;
};

}  // namespace

std::shared_ptr<const Recipe> FindRecipe(Call& call) {
  const Simulator& simulator = GetSimulator();
  Key key;
  key.Add(std::hash<c10::OperatorHandle>()(call.op.handle));
  key.Add(static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 16 |
          (at::globalContext().deterministicAlgorithms() ? 1 << 10 : 0) |
          (simulator.jit_compile() ? 1 << 9 : 0) | (simulator.internal_formats() ? 1 << 8 : 0) |
          static_cast<uint8_t>(Resolve(-1)));
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    AddValue(call.arguments[i], static_cast<int>(i), call, key);
  }
  thread_local Cache cache;
  if (const uint64_t generation = SessionGeneration();
      generation != cache.generation || cache.recipes.size() >= kMostRecipes) {
    cache = {generation};
  }
  if (const auto found = cache.recipes.find(key.value()); found != cache.recipes.end()) {
    return found->second;
  }
  auto recipe = std::make_shared<const Recipe>(MakeRecipe(call));
  cache.recipes.emplace(key.value(), recipe);
  return recipe;
}

}  // namespace dryrun::pytorch
