// The library that LD_PRELOAD puts into every process of a job, whatever its language.
//
// It is loaded into other people's programs and runs between their fork and exec, so it uses the C
// library alone, and allocates nothing there.
#pragma once

#include <dlfcn.h>

#define DRYRUN_EXPORT extern "C" __attribute__((visibility("default")))

namespace dryrun::preload {

// The job's scratch folder, or "" outside a job. The program cannot unset it.
const char* JobFolder();

// The C library's own function of a name that this library also defines.
template <typename Function>
Function* Next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace dryrun::preload
