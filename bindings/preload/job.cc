// Keeps a process, and all that it starts, in its job: see python/dryrun/job/environment.py.
#include "bindings/preload/job.h"

#include <alloca.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace dryrun::preload {
namespace {

// A variable that must have one entry among those that colons separate.
struct Requirement {
  const char* prefix;
  std::array<char, PATH_MAX> entry{};
};

Requirement job = {"DRYRUN_JOB="};
Requirement library = {"LD_PRELOAD="};
Requirement startup = {"PYTHONPATH="};

void Require(Requirement& requirement, const char* entry, const char* more = "") {
  std::snprintf(requirement.entry.data(), requirement.entry.size(), "%s%s", entry, more);
}

bool Sets(const char* variable, const Requirement& requirement) {
  return std::strncmp(variable, requirement.prefix, std::strlen(requirement.prefix)) == 0;
}

// Calls `start` with the variables that a script such as `PYTHONPATH=src python x.py` has dropped.
template <typename Start>
int WithJobVariables(char* const* given, Start start) {
  if (*JobFolder() == '\0') return start(given);
  size_t count = 0;
  while (given != nullptr && given[count] != nullptr) ++count;
  auto** const variables = static_cast<char**>(alloca((count + 4) * sizeof(char*)));
  std::copy_n(given, count, variables);
  for (const Requirement* requirement : {&job, &library, &startup}) {
    char** const place = std::find_if(variables, variables + count,
                                      [&](const char* each) { return Sets(each, *requirement); });
    const bool is_new = place == variables + count;
    const char* value = is_new ? "" : *place + std::strlen(requirement->prefix);
    const char* entry = requirement->entry.data();
    // A job inside this one names its own folder.
    if (requirement == &job ? *value != '\0' : std::strstr(value, entry) == value) continue;
    const size_t size =
        std::strlen(requirement->prefix) + std::strlen(entry) + std::strlen(value) + 2;
    auto* const variable = static_cast<char*>(alloca(size));
    char* end = stpcpy(stpcpy(variable, requirement->prefix), entry);
    if (*value != '\0') stpcpy(stpcpy(end, ":"), value);
    *place = variable;
    if (is_new) ++count;
  }
  variables[count] = nullptr;
  return start(variables);
}

// Python's flags -E, -I and -S keep it from finding our sitecustomize.
bool IgnoresStartupFolder(char** arguments) {
  for (++arguments; *arguments != nullptr && **arguments == '-'; ++arguments) {
    const char* flags = *arguments + 1;
    const size_t plain = *flags == '-' ? 0 : std::strcspn(flags, "cmWX");
    if (std::strcspn(flags, "EIS") < plain) return true;
    if (flags[plain] == 'c' || flags[plain] == 'm') break;
    const bool value_follows = plain + 1 == std::strlen(flags) && arguments[1] != nullptr;
    if (value_follows) ++arguments;
  }
  return false;
}

int AttachBeforeProgram(const char* event, void* /*arguments*/, void* /*data*/) {
  static bool attached = false;
  if (attached || std::strstr(event, "cpython.run_") != event) return 0;
  attached = true;
  const auto run = reinterpret_cast<int (*)(const char*)>(dlsym(nullptr, "PyRun_SimpleString"));
  return run(
      "__import__('runpy').run_path("
      "__import__('os').environ['DRYRUN_JOB'] + '/startup/sitecustomize.py')");
}

// These would start the job for real on other machines.
void SkipRemoteShell() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const char* name = basename(reinterpret_cast<const char*>(getauxval(AT_EXECFN)));
  for (const char* remote : {"ssh", "scp", "sftp", "rsh", "pdsh", "srun", "sbatch"}) {
    if (std::strcmp(name, remote) != 0) continue;
    dprintf(STDERR_FILENO, "dryrun: skipped %s, because a dry run contacts no other host\n", name);
    Requirement mark{};
    std::snprintf(mark.entry.data(), PATH_MAX, "%.4000s/skipped-%s", JobFolder(), name);
    close(creat(mark.entry.data(), S_IRUSR | S_IWUSR));
    _exit(0);
  }
}

}  // namespace

// For a process that loaded this library before its job began.
DRYRUN_EXPORT void DryrunJoinJob(const char* folder) {
  Require(job, folder);
  Require(library, folder, "/startup/preload.so");
  Require(startup, folder, "/startup");
}

const char* JobFolder() { return job.entry.data(); }

namespace {

__attribute__((constructor)) void Start(int /*count*/, char** arguments) {
  const char* folder = std::getenv("DRYRUN_JOB");
  if (folder == nullptr) return;
  DryrunJoinJob(folder);
  SkipRemoteShell();
  using AddHook = int (*)(decltype(&AttachBeforeProgram), void*);
  const auto add_hook = reinterpret_cast<AddHook>(dlsym(nullptr, "PySys_AddAuditHook"));
  if (add_hook != nullptr && IgnoresStartupFolder(arguments))
    add_hook(AttachBeforeProgram, nullptr);
}

// Looked up now, because dlsym is not safe between fork and exec.
auto* const next_execve = Next<decltype(execve)>("execve");
auto* const next_execvpe = Next<decltype(execvpe)>("execvpe");
auto* const next_spawn = Next<decltype(posix_spawn)>("posix_spawn");
auto* const next_spawnp = Next<decltype(posix_spawnp)>("posix_spawnp");

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
DRYRUN_EXPORT int execve(const char* path, char* const* arguments, char* const* given) noexcept {
  return WithJobVariables(given,
                          [&](char* const* all) { return next_execve(path, arguments, all); });
}

DRYRUN_EXPORT int execvpe(const char* name, char* const* arguments, char* const* given) noexcept {
  return WithJobVariables(given,
                          [&](char* const* all) { return next_execvpe(name, arguments, all); });
}

DRYRUN_EXPORT int execv(const char* path, char* const* arguments) noexcept {
  return execve(path, arguments, environ);
}

DRYRUN_EXPORT int execvp(const char* name, char* const* arguments) noexcept {
  return execvpe(name, arguments, environ);
}

DRYRUN_EXPORT int posix_spawn(pid_t* process, const char* path,
                              const posix_spawn_file_actions_t* actions,
                              const posix_spawnattr_t* attributes, char* const* arguments,
                              char* const* given) {
  return WithJobVariables(given, [&](char* const* all) {
    return next_spawn(process, path, actions, attributes, arguments, all);
  });
}

DRYRUN_EXPORT int posix_spawnp(pid_t* process, const char* name,
                               const posix_spawn_file_actions_t* actions,
                               const posix_spawnattr_t* attributes, char* const* arguments,
                               char* const* given) {
  return WithJobVariables(given, [&](char* const* all) {
    return next_spawnp(process, name, actions, attributes, arguments, all);
  });
}

// The C library starts the shell by a way of its own, with this process's variables.
DRYRUN_EXPORT int system(const char* command) {
  WithJobVariables(environ, [](char* const* all) {
    for (; *JobFolder() != '\0' && *all != nullptr; ++all) {
      if (Sets(*all, job) || Sets(*all, library) || Sets(*all, startup)) putenv(strdup(*all));
    }
    return 0;
  });
  return Next<decltype(system)>("system")(command);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace dryrun::preload
