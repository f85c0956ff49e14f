// Each part of the device registers itself with PyTorch, after ChooseBackend.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace dryrun::pytorch {

void InstallAllocator();
void InstallDeviceGuard();
void InstallHooks();
void InstallHostMemory();
void InstallOperators();

// These replace kernels of InstallOperators, and so come after it.
void InstallStorageOperators();
void InstallHostReads();
void InstallAscendOperators();
void InstallCudaAttention();

// Routes an operator outside aten through its Meta kernel, whatever other kernels it has.
void AdoptOperator(const std::string& qualified_name);

// The policies are lower_precision, fp32, fp32_result, promote and refuse.
void InstallAutocast(const std::map<std::string, std::vector<std::string>>& operators_by_policy);

}  // namespace dryrun::pytorch
