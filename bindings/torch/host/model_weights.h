// Keeps a big model's weights from filling the host. Other host tensors stay real.
#pragma once

#include <functional>
#include <optional>

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

// From now on the tensor's initialisation may be replaced by a pattern. See lazy_pages.h.
void MarkHostWeights(const at::Tensor& tensor);

// `test` says whether this thread is in a module's constructor. What is filled at random there is
// taken for a weight before it is registered as one.
void SetConstructorTest(std::function<bool()> test);

// A run's first weights get real values, whatever earlier runs in the process have built.
void RestartWeightCount();

// Whether the tensor's initialisation would be replaced.
bool InitialisesLazily(const at::Tensor& tensor);

// Fills a large host tensor with `value`, or else with filler, without touching its pages. False if
// it is small or is only part of its storage.
bool FillLazily(const at::Tensor& tensor, const std::optional<c10::Scalar>& value);

// Gives a host tensor values that a freshly initialised model could have.
void FillWithWeights(const at::Tensor& tensor);

// Whether a storage, on the host or the card, is worth its space in a file: it is small, or holds
// data that the program put there.
bool HasValues(const c10::Storage& storage);

}  // namespace dryrun::pytorch
