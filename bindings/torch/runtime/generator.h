// Random number generators of the virtual card.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace dryrun::pytorch {

at::Generator NewGenerator(c10::DeviceIndex index);
const at::Generator& DefaultGenerator(c10::DeviceIndex index);

// A host generator for one small draw. It follows the card's seed, so that reseeding repeats the
// draw, and leaves the host's own sequence as a real run would.
at::Generator HostGeneratorFor(const std::optional<at::Generator>& given, c10::DeviceIndex index);

}  // namespace dryrun::pytorch
