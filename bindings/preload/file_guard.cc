// Puts the C library's file functions on the layer, in a job that has no kernel view.
#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <type_traits>

#include "bindings/preload/file_layer.h"
#include "bindings/preload/job.h"

namespace dryrun::preload::files {
namespace {

constexpr int kWriteFlags = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
constexpr int kDone = -1;

// A file as the program names it.
struct Name {
  const char* text;
  int folder = AT_FDCWD;
  int flags = 0;  // AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH

  bool Find(Place& place) const {
    if (text == nullptr || (*text == '\0' && (flags & AT_EMPTY_PATH) == 0)) return false;
    return Locate(folder, text, (flags & AT_SYMLINK_NOFOLLOW) == 0, place);
  }
};

Name Itself(const char* text, int folder = AT_FDCWD) { return {text, folder, AT_SYMLINK_NOFOLLOW}; }
Name Descriptor(int file) { return {"", file, AT_EMPTY_PATH}; }

template <typename Result = int>
Result ResultOf(int error) {
  if (error != 0) errno = error;
  if constexpr (std::is_pointer_v<Result>) {
    return nullptr;
  } else {
    return error == 0 ? 0 : -1;
  }
}

int Done(int error) { return error == 0 ? kDone : error; }

// Returns `call(path)`, for the path at which `prepare(place)` leaves the place. If that returns an
// error or kDone, there is no call. Not inlined, so that only a job
// that uses the layer needs room on its stack for places.
template <typename Prepare, typename Call>
__attribute__((noinline)) auto Divert(Name name, bool only_looks, Prepare prepare, Call call) {
  const int before = errno;
  const Bypass bypass;
  Place place;
  if ((!only_looks || HasDivertedAnything()) && name.Find(place)) {
    if (const int error = prepare(place))
      return ResultOf<decltype(call(name.text))>(error == kDone ? 0 : error);
    if (place.is_rerouted) name.text = *place.actual.c_str() == '\0' ? "/" : place.actual.c_str();
  }
  errno = before;
  return call(name.text);
}

template <typename Call>
auto Look(Name name, Call call) {
  const bool is_descriptor = name.text == nullptr || *name.text == '\0';
  return is_descriptor ? call(name.text) : Divert(name, true, [](Place&) { return 0; }, call);
}

template <typename Call>
auto Open(Name name, int flags, Call call) {
  const bool is_exclusive = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
  if (is_exclusive || (flags & O_NOFOLLOW) != 0) name.flags = AT_SYMLINK_NOFOLLOW;
  if ((flags & kWriteFlags) == 0) return Look(name, call);
  return Divert(
      name, false,
      [&](Place& place) { return is_exclusive ? ToCreate(place) : ToWrite(place, flags); }, call);
}

int FlagsOf(const char* mode) {
  const int writes = std::strchr(mode, '+') != nullptr ? O_RDWR : 0;
  const int creates = O_CREAT | (std::strchr(mode, 'x') != nullptr ? O_EXCL : 0);
  return *mode == 'r' ? writes : creates | (*mode == 'w' ? O_TRUNC : 0);
}

template <typename Call>
int Create(Name name, Call call) {
  return Divert(name, false, ToCreate, call);
}

template <typename Call>
int Describe(Name name, Call call) {
  return Divert(name, false, [](Place& place) { return ToDescribe(place) ? 0 : kDone; }, call);
}

// The descriptor of an older file was opened for reading, and stays on the real file.
template <typename Call>
int DescribeOpenFile(int file, Call call) {
  const bool is_for_writing = (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
  const auto prepare = [](Place& place) {
    return ToDescribe(place) && !place.is_rerouted ? 0 : kDone;
  };
  return is_for_writing ? call("") : Divert(Descriptor(file), false, prepare, call);
}

// Lets the layer do all the work.
template <typename Change, typename Call>
int Perform(Name name, Change change, Call call) {
  return Divert(name, false, [&](Place& place) { return Done(change(place)); }, call);
}

template <typename Call>
int Delete(Name name, bool folder, Call call) {
  return Perform(name, [&](Place& place) { return Remove(place, folder); }, call);
}

template <typename Call>
int Mkdir(Name name, mode_t mode, Call call) {
  return Perform(name, [&](Place& place) { return MakeFolder(place, mode); }, call);
}

template <typename Call>
int Relate(int (*change)(Place&, Place&), Name source, Name target, unsigned flags, Call call) {
  const auto perform = [&](Place& to) {
    Place from;
    // A file without a name is linked from /proc.
    if (!source.Find(from)) return to.mode != 0 ? EEXIST : ToCreate(to);
    if ((flags & ~RENAME_NOREPLACE) != 0) return EINVAL;
    return Done(flags != 0 && to.mode != 0 ? EEXIST : change(from, to));
  };
  return Divert(target, false, perform, call);
}

// For a function that fills in `pattern` with the name of a file that it makes.
template <typename Call>
auto MakeTemporary(const char* pattern, Call call) {
  const auto result = call(pattern);
  if (result == ResultOf<decltype(call(pattern))>(errno != 0 ? errno : EIO)) return result;
  const auto note = [](Place& place) {
    NoteMade(place.path);
    return 0;
  };
  return Divert(Itself(pattern), false, note, [&](const char*) { return result; });
}

template <typename Call>
int Bind(const sockaddr_un* address, socklen_t size, Call call) {
  if (address == nullptr || address->sun_family != AF_UNIX || size > sizeof(*address))
    return call("");
  std::array<char, sizeof(*address) + 1> copy{};
  std::memcpy(copy.data(), address, size);
  const auto note = [](Place& place) { return place.is_rerouted ? 0 : ToCreate(place); };
  return Divert(Itself(&copy[offsetof(sockaddr_un, sun_path)]), false, note, call);
}

// An open folder whose real entries have all been read, and its shadow, which is read next.
struct Listing {
  std::atomic<DIR*> folder;
  DIR* shadow;
};
std::array<Listing, 256> listings;

Listing* FindListing(DIR* folder) {
  for (Listing& listing : listings) {
    if (listing.folder == folder) return &listing;
  }
  return nullptr;
}

Listing* StartListing(DIR* folder, const Path& shadow) {
  for (Listing& listing : listings) {
    DIR* none = nullptr;
    if (!listing.folder.compare_exchange_strong(none, folder)) continue;
    listing.shadow = opendir(shadow.c_str());
    return &listing;
  }
  return nullptr;
}

void EndListing(DIR* folder) {
  const Bypass bypass;
  if (Listing* listing = folder == nullptr ? nullptr : FindListing(folder)) {
    if (listing->shadow != nullptr) closedir(listing->shadow);
    listing->folder = nullptr;
  }
}

__attribute__((noinline)) dirent* NextEntry(DIR* stream, dirent* (*read)(DIR*)) {
  const int before = errno;
  const Bypass bypass;
  Place folder;
  const bool is_layered = HasDivertedAnything() && Descriptor(dirfd(stream)).Find(folder) &&
                          folder.actual == folder.path && access(ShadowOf(folder).c_str(), 0) == 0;
  errno = before;
  Listing* listing = FindListing(stream);
  if (!is_layered && listing == nullptr) return read(stream);
  while (true) {
    dirent* entry = listing == nullptr ? read(stream) : nullptr;
    if (entry == nullptr && listing == nullptr) listing = StartListing(stream, ShadowOf(folder));
    if (listing != nullptr && listing->shadow != nullptr) entry = read(listing->shadow);
    Place place = folder;
    if (entry != nullptr) Descend(place, entry->d_name);
    struct stat real;
    const bool was_listed = listing != nullptr && lstat(place.path.c_str(), &real) == 0;
    errno = before;
    if (entry == nullptr) return nullptr;
    if (place.mode == 0 || was_listed) continue;
    entry->d_type = IFTODT(place.mode);
    return entry;
  }
}

// Threads may race to fill it, with the same value.
template <typename Function>
Function* NextOnce(std::atomic<Function*>& known, const char* name) {
  if (known == nullptr) known = Next<Function>(name);
  return known;
}

}  // namespace

DRYRUN_EXPORT int DryrunFileGuardIsOn() { return IsOn() ? 1 : 0; }
DRYRUN_EXPORT void DryrunBypassFileGuard(int on) { Bypass::Set(on != 0); }

// Defines the C library's function `name`, under a C++ name that clashes with no header's. In
// `action`, `call(path)` is the C library's own function with that first path.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define GUARD(Result, name, parameters, arguments, action)                               \
  DRYRUN_EXPORT Result guarded_##name parameters __asm__(#name);                         \
  Result guarded_##name parameters {                                                     \
    static std::atomic<decltype(&guarded_##name)> known;                                 \
    auto* const next = NextOnce(known, #name);                                           \
    const auto call = [&]([[maybe_unused]] const char* path) { return next arguments; }; \
    return IsOn() ? action : call(path);                                                 \
  }
// A function that has a twin for large files.
#define GUARD_BOTH(Result, name, ...) \
  GUARD(Result, name, __VA_ARGS__) GUARD(Result, name##64, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

namespace {
// For the functions that take no path.
constexpr const char* path = "";  // NOLINT(readability-identifier-naming)
}  // namespace

using Text = const char*;

// The optional mode of `open` is passed as a third argument would be.
// clang-format off
GUARD_BOTH(int, open, (Text path, int flags, mode_t mode), (path, flags, mode), Open({path}, flags, call))
GUARD_BOTH(int, openat, (int at, Text path, int flags, mode_t mode), (at, path, flags, mode), Open({path, at}, flags, call))
GUARD(int, __open_2, (Text path, int flags), (path, flags), Open({path}, flags, call))
GUARD(int, __open64_2, (Text path, int flags), (path, flags), Open({path}, flags, call))
GUARD(int, __openat_2, (int at, Text path, int flags), (at, path, flags), Open({path, at}, flags, call))
GUARD(int, __openat64_2, (int at, Text path, int flags), (at, path, flags), Open({path, at}, flags, call))
GUARD_BOTH(int, creat, (Text path, mode_t mode), (path, mode), Open({path}, O_CREAT | O_TRUNC, call))
GUARD_BOTH(void*, fopen, (Text path, Text mode), (path, mode), Open({path}, FlagsOf(mode), call))
GUARD_BOTH(void*, freopen, (Text path, Text mode, void* file), (path, mode, file), Open({path}, FlagsOf(mode), call))
GUARD_BOTH(int, truncate, (Text path, off_t size), (path, size), Open({path}, size == 0 ? O_TRUNC : O_WRONLY, call))
GUARD(int, posix_spawn_file_actions_addopen, (void* actions, int file, Text path, int flags, mode_t mode), (actions, file, path, flags, mode), Open({path}, flags, call))

GUARD_BOTH(int, stat, (Text path, void* status), (path, status), Look({path}, call))
GUARD_BOTH(int, lstat, (Text path, void* status), (path, status), Look(Itself(path), call))
GUARD_BOTH(int, fstatat, (int at, Text path, void* status, int flags), (at, path, status, flags), Look({path, at, flags}, call))
// Programs that were built before glibc 2.33 call these three.
GUARD_BOTH(int, __xstat, (int version, Text path, void* status), (version, path, status), Look({path}, call))
GUARD_BOTH(int, __lxstat, (int version, Text path, void* status), (version, path, status), Look(Itself(path), call))
GUARD_BOTH(int, __fxstatat, (int version, int at, Text path, void* status, int flags), (version, at, path, status, flags), Look({path, at, flags}, call))
GUARD(int, statx, (int at, Text path, int flags, unsigned mask, void* status), (at, path, flags, mask, status), Look({path, at, flags}, call))
GUARD(int, access, (Text path, int mode), (path, mode), Look({path}, call))
GUARD(int, eaccess, (Text path, int mode), (path, mode), Look({path}, call))
GUARD(int, euidaccess, (Text path, int mode), (path, mode), Look({path}, call))
GUARD(int, faccessat, (int at, Text path, int mode, int flags), (at, path, mode, flags), Look({path, at, flags}, call))
GUARD(ssize_t, readlink, (Text path, char* text, size_t size), (path, text, size), Look(Itself(path), call))
GUARD(ssize_t, readlinkat, (int at, Text path, char* text, size_t size), (at, path, text, size), Look(Itself(path, at), call))
GUARD(ssize_t, listxattr, (Text path, char* names, size_t size), (path, names, size), Look({path}, call))
GUARD(ssize_t, llistxattr, (Text path, char* names, size_t size), (path, names, size), Look(Itself(path), call))
GUARD(ssize_t, getxattr, (Text path, Text key, void* value, size_t size), (path, key, value, size), Look({path}, call))
GUARD(ssize_t, lgetxattr, (Text path, Text key, void* value, size_t size), (path, key, value, size), Look(Itself(path), call))
GUARD(int, chdir, (Text path), (path), Look({path}, call))
GUARD(void*, opendir, (Text path), (path), Look({path}, call))
GUARD_BOTH(dirent*, readdir, (DIR* folder), (folder), NextEntry(folder, next))
GUARD(int, closedir, (DIR* folder), (folder), (EndListing(folder), call(path)))
GUARD(void, rewinddir, (DIR* folder), (folder), (EndListing(folder), call(path)))

GUARD(int, chmod, (Text path, mode_t mode), (path, mode), Describe({path}, call))
GUARD(int, lchmod, (Text path, mode_t mode), (path, mode), Describe(Itself(path), call))
GUARD(int, fchmodat, (int at, Text path, mode_t mode, int flags), (at, path, mode, flags), Describe({path, at, flags}, call))
GUARD(int, fchmod, (int file, mode_t mode), (file, mode), DescribeOpenFile(file, call))
GUARD(int, chown, (Text path, uid_t user, gid_t group), (path, user, group), Describe({path}, call))
GUARD(int, lchown, (Text path, uid_t user, gid_t group), (path, user, group), Describe(Itself(path), call))
GUARD(int, fchownat, (int at, Text path, uid_t user, gid_t group, int flags), (at, path, user, group, flags), Describe({path, at, flags}, call))
GUARD(int, fchown, (int file, uid_t user, gid_t group), (file, user, group), DescribeOpenFile(file, call))
GUARD(int, utime, (Text path, void* times), (path, times), Describe({path}, call))
GUARD(int, utimes, (Text path, void* times), (path, times), Describe({path}, call))
GUARD(int, lutimes, (Text path, void* times), (path, times), Describe(Itself(path), call))
GUARD(int, utimensat, (int at, Text path, void* times, int flags), (at, path, times, flags), Describe({path, at, flags}, call))
GUARD(int, futimens, (int file, void* times), (file, times), DescribeOpenFile(file, call))
GUARD(int, setxattr, (Text path, Text key, void* value, size_t size, int flags), (path, key, value, size, flags), Describe({path}, call))
GUARD(int, lsetxattr, (Text path, Text key, void* value, size_t size, int flags), (path, key, value, size, flags), Describe(Itself(path), call))
GUARD(int, fsetxattr, (int file, Text key, void* value, size_t size, int flags), (file, key, value, size, flags), DescribeOpenFile(file, call))
GUARD(int, removexattr, (Text path, Text key), (path, key), Describe({path}, call))
GUARD(int, lremovexattr, (Text path, Text key), (path, key), Describe(Itself(path), call))

GUARD(int, mkdir, (Text path, mode_t mode), (path, mode), Mkdir(Itself(path), mode, call))
GUARD(int, mkdirat, (int at, Text path, mode_t mode), (at, path, mode), Mkdir(Itself(path, at), mode, call))
GUARD(int, mkfifo, (Text path, mode_t mode), (path, mode), Create(Itself(path), call))
GUARD(int, mkfifoat, (int at, Text path, mode_t mode), (at, path, mode), Create(Itself(path, at), call))
GUARD(int, symlink, (Text target, Text path), (target, path), Create(Itself(path), call))
GUARD(int, symlinkat, (Text target, int at, Text path), (target, at, path), Create(Itself(path, at), call))
GUARD_BOTH(int, mkstemp, (Text path), (path), MakeTemporary(path, call))
GUARD_BOTH(int, mkstemps, (Text path, int suffix), (path, suffix), MakeTemporary(path, call))
GUARD_BOTH(int, mkostemp, (Text path, int flags), (path, flags), MakeTemporary(path, call))
GUARD_BOTH(int, mkostemps, (Text path, int suffix, int flags), (path, suffix, flags), MakeTemporary(path, call))
GUARD(int, bind, (int file, const sockaddr_un* address, socklen_t size), (file, address, size), Bind(address, size, call))
GUARD(char*, mkdtemp, (Text path), (path), MakeTemporary(path, call))

GUARD(int, unlink, (Text path), (path), Delete(Itself(path), false, call))
GUARD(int, rmdir, (Text path), (path), Delete(Itself(path), true, call))
GUARD(int, unlinkat, (int at, Text path, int flags), (at, path, flags), Delete(Itself(path, at), (flags & AT_REMOVEDIR) != 0, call))
GUARD(int, remove, (Text path), (path), Perform(Itself(path), [](Place& place) { return Remove(place, S_ISDIR(place.mode)); }, call))
GUARD(int, link, (Text from, Text path), (from, path), Relate(Link, Itself(from), Itself(path), 0, call))
GUARD(int, linkat, (int from_at, Text from, int at, Text path, int flags), (from_at, from, at, path, flags), Relate(Link, {from, from_at, (flags & AT_SYMLINK_FOLLOW) != 0 ? 0 : AT_SYMLINK_NOFOLLOW}, Itself(path, at), 0, call))
GUARD(int, rename, (Text from, Text path), (from, path), Relate(Move, Itself(from), Itself(path), 0, call))
GUARD(int, renameat, (int from_at, Text from, int at, Text path), (from_at, from, at, path), Relate(Move, Itself(from, from_at), Itself(path, at), 0, call))
GUARD(int, renameat2, (int from_at, Text from, int at, Text path, unsigned flags), (from_at, from, at, path, flags), Relate(Move, Itself(from, from_at), Itself(path, at), flags, call))
// clang-format on

}  // namespace dryrun::preload::files
