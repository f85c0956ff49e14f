// The heavy headers that nearly every file here needs. Add to them sparingly: users wait for this
// folder to compile against their PyTorch.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "simulator/simulator.h"
