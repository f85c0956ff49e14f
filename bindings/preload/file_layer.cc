#include "bindings/preload/file_layer.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "bindings/preload/job.h"

namespace dryrun::preload::files {
namespace {

constexpr const char* kAlias = "/proc/self/root";
constexpr off_t kLargeBytes = 1 << 26;
constexpr int kMostLinks = 40;

__attribute__((tls_model("initial-exec"))) thread_local bool is_bypassed = false;

int ErrorOf(long result) { return result < 0 ? errno : 0; }

// What follows `prefix`, or null if `text` does not start with it.
const char* After(const char* text, const char* prefix) {
  const size_t size = std::strlen(prefix);
  return std::strncmp(text, prefix, size) == 0 ? text + size : nullptr;
}

bool IsWithin(const char* path, const char* folder) {
  const char* rest = After(path, std::strcmp(folder, "/") == 0 ? "" : folder);
  return rest != nullptr && (*rest == '\0' || *rest == '/');
}

Path InState(const char* name, const Path& path = Path()) {
  Path result(JobFolder(), "/files/", name);
  result.Append(path.c_str());
  return result;
}

Path Nothing() { return InState("removed/file"); }

mode_t ModeOf(const Path& path) {
  struct stat status;
  return lstat(*path.c_str() == '\0' ? "/" : path.c_str(), &status) == 0 ? status.st_mode : 0;
}

Path ReadLink(const Path& link) {
  Path target;
  const ssize_t size = readlink(link.c_str(), target.data(), PATH_MAX);
  target.data()[size < 0 ? 0 : size] = '\0';
  return target;
}

Path KnownAs(const Path& actual) {
  const char* rest = After(actual.c_str(), InState("shadow/").c_str());
  return rest == nullptr ? actual : Path("/", rest);
}

Path Parent(Path path) {
  path.RemoveLastName();
  return path;
}

void MakeParents(Path path) {
  for (char* at = path.data() + std::strlen(JobFolder()); *at != '\0'; ++at) {
    if (*at != '/') continue;
    *at = '\0';
    mkdir(path.c_str(), S_IRWXU);
    *at = '/';
  }
}

// Calls `visit(name)` until it returns an error.
template <typename Visit>
int ForEachName(const Path& folder, Visit visit) {
  DIR* stream = opendir(folder.c_str());
  if (stream == nullptr) return 0;
  int error = 0;
  for (const dirent* entry = nullptr; error == 0 && (entry = readdir(stream)) != nullptr;) {
    const char* name = entry->d_name;
    if (std::strcmp(name, ".") != 0 && std::strcmp(name, "..") != 0) error = visit(name);
  }
  closedir(stream);
  return error;
}

// An entry may be visited twice, if the first visit leaves it there.
template <typename Visit>
int ForEachEntry(const Place& folder, Visit visit) {
  const auto visit_name = [&](const char* name) {
    Place entry = folder;
    Descend(entry, name);
    return entry.mode == 0 ? 0 : visit(entry, name);
  };
  const int error = ForEachName(folder.actual, visit_name);
  return error != 0 ? error : ForEachName(ShadowOf(folder), visit_name);
}

int CheckEmpty(const Place& folder) {
  return ForEachEntry(folder, [](Place&, const char*) { return ENOTEMPTY; });
}

void RemoveTree(const Path& path) {
  if (unlink(path.c_str()) == 0 || !S_ISDIR(ModeOf(path))) return;
  ForEachName(path, [&](const char* name) {
    RemoveTree(Path(path.c_str(), "/", name));
    return 0;
  });
  rmdir(path.c_str());
}

// Whether `path` is within an entry of one of the lists in python/dryrun/files/state.py.
bool IsListed(const char* list, const Path& path) {
  const int file = open(InState(list).c_str(), O_RDONLY | O_CLOEXEC);
  const off_t size = lseek(file, 0, SEEK_END);
  void* mapped = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  close(file);
  if (mapped == MAP_FAILED) return false;
  const char* entries = static_cast<const char*>(mapped);
  bool found = false;
  for (const char* at = entries; at < entries + size; at += std::strlen(at) + 1)
    found = found || IsWithin(path.c_str(), at);
  munmap(mapped, size);
  return found;
}

bool IsExempt(const Path& path) {
  const char* text = path.c_str();
  const bool is_device = IsWithin(text, "/dev") && !IsWithin(text, "/dev/shm");
  return is_device || IsWithin(text, "/sys") || std::strstr(text, "/__pycache__/") != nullptr ||
         IsListed("exempt", path);
}

Path MarkerOf(const Path& path) {
  const char* name = std::strrchr(path.c_str(), '/');
  return InState("made",
                 Path(Parent(path).c_str(), "/.dryrun-made", name == nullptr ? "/." : name));
}

bool IsMade(const Path& path) { return S_ISREG(ModeOf(MarkerOf(path))); }

// Whether a new file at `path` would change an older SQLite database or Git repository.
bool JoinsOlder(const Path& path) {
  const auto is_kept_before = [&](const char* end) {
    Path whole = path;
    whole.data()[end - path.c_str()] = '\0';
    return ModeOf(whole) != 0 && !IsMade(whole) && !IsExempt(path) && !IsListed("allowed", whole);
  };
  const char* dash = std::strrchr(path.c_str(), '-');
  for (const char* suffix : {"-wal", "-shm", "-journal"}) {
    if (dash != nullptr && std::strcmp(dash, suffix) == 0 && dash[-1] != '/' &&
        is_kept_before(dash))
      return true;
  }
  const char* git = std::strstr(path.c_str(), "/.git/");
  return git != nullptr && is_kept_before(git + std::strlen("/.git"));
}

// Whether the job may really change or make `place`. If so, notes that it does.
bool Claim(const Place& place) {
  if (!(place.actual == place.path) || (place.mode == 0 && JoinsOlder(place.path))) return false;
  if (place.mode == 0 && S_ISDIR(ModeOf(Parent(place.path)))) NoteMade(place.path);
  if (place.mode == 0 || IsMade(place.path) || IsExempt(place.path)) return true;
  if (!IsListed("allowed", place.path)) return false;
  const int list = open(InState("changed").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600);
  const ssize_t written = write(list, place.path.c_str(), std::strlen(place.path.c_str()) + 1);
  close(list);
  return written > 0;
}

// Real, and not the user's.
bool IsOwn(const Place& place) {
  return place.actual == place.path && (IsMade(place.path) || IsExempt(place.path));
}

// The job removed `path`, and the next file of that name may be somebody else's.
void Release(const Path& path) {
  const char* suffix = std::strrchr(path.c_str(), '.');
  if (suffix == nullptr || std::strcmp(suffix, ".lock") != 0) unlink(MarkerOf(path).c_str());
}

// Of what is inside a folder that was renamed.
void MoveMarkers(const Path& source, const Path& target) {
  const Path markers = InState("made", target);
  RemoveTree(markers);
  MakeParents(markers);
  rename(InState("made", source).c_str(), markers.c_str());
}

Place FolderOf(const Place& place) {
  Place folder;
  Locate(AT_FDCWD, Path(Parent(place.path).c_str(), "/").c_str(), true, folder);
  return folder;
}

// Points `place` at the shadow, and empties it there.
int MakeRoom(Place& place) {
  const mode_t folder = FolderOf(place).mode;
  if (!S_ISDIR(folder)) return folder == 0 ? ENOENT : ENOTDIR;
  place.actual = ShadowOf(place);
  place.is_rerouted = true;
  MakeParents(place.actual);
  RemoveTree(place.actual);
  return 0;
}

int Hide(Place& place) {
  if (const int error = MakeRoom(place)) return error;
  const Place folder = FolderOf(place);
  const bool is_real = folder.actual == folder.path && ModeOf(place.path) != 0;
  return is_real ? ErrorOf(mkfifo(place.actual.c_str(), 0600)) : 0;
}

// Copies a file or a link to a new name. Holes stay holes.
int Copy(const Path& source, const Path& target, bool with_content = true) {
  struct stat status;
  if (lstat(source.c_str(), &status) != 0) return errno;
  if (S_ISLNK(status.st_mode)) return ErrorOf(symlink(ReadLink(source).c_str(), target.c_str()));
  const int to = open(target.c_str(), O_WRONLY | O_CREAT | O_TRUNC, status.st_mode & ALLPERMS);
  if (to < 0) return errno;
  int error = 0;
  if (with_content) {
    const int from = open(source.c_str(), O_RDONLY | O_NONBLOCK);
    error = from < 0 ? errno : ErrorOf(ftruncate(to, status.st_size));
    for (off_t at = 0; error == 0 && (at = lseek(from, at, SEEK_DATA)) >= 0;) {
      lseek(to, at, SEEK_SET);
      error = ErrorOf(sendfile(to, from, &at, lseek(from, at, SEEK_HOLE) - at));
    }
    const std::array times = {status.st_atim, status.st_mtim};
    futimens(to, times.data());
    close(from);
  }
  close(to);
  return error;
}

// Makes `target`, in the shadow, show the content of `source`.
int Share(const Place& source, Place& target) {
  if (const int error = MakeRoom(target)) return error;
  const char* name = target.actual.c_str();
  if (source.actual == ShadowOf(source)) return ErrorOf(link(source.actual.c_str(), name));
  if (IsOwn(source)) return Copy(source.path, target.actual);
  return ErrorOf(symlink(Path(kAlias, source.actual.c_str()).c_str(), name));
}

int MoveFolder(Place& source, Place& target) {
  if (const int error = target.mode == 0 ? MakeFolder(target, source.mode & ALLPERMS) : 0)
    return error;
  Locate(AT_FDCWD, Path(target.path).c_str(), false, target);
  const int error = ForEachEntry(source, [&](Place& entry, const char* name) {
    Place moved = target;
    Descend(moved, name);
    return Move(entry, moved);
  });
  return error != 0 ? error : Remove(source, true);
}

}  // namespace

Path::Path(const char* first, const char* second, const char* third) {
  text_[0] = '\0';
  for (const char* part : {first, second, third}) Append(part);
}

void Path::Append(const char* text) {
  std::strncat(data(), text, text_.size() - std::strlen(data()) - 1);
}

void Path::RemoveLastName() {
  if (char* slash = std::strrchr(data(), '/')) *slash = '\0';
}

bool Path::operator==(const Path& other) const { return std::strcmp(c_str(), other.c_str()) == 0; }

Bypass::Bypass() : before_(is_bypassed) { is_bypassed = true; }
Bypass::~Bypass() { is_bypassed = before_; }
void Bypass::Set(bool on) { is_bypassed = on; }

bool IsOn() {
  if (is_bypassed || *JobFolder() == '\0') return false;
  // The last answer, above it a hash of the job's folder: a fork may join another job.
  static std::atomic<size_t> known = 0;
  size_t job = 0;
  for (const char* at = JobFolder(); *at != '\0'; ++at) job = job * 131 + 2 * size_t{1} * *at;
  if ((known | 1) != (job | 1)) {
    const Bypass bypass;
    known = job | (ModeOf(InState("refusal")) != 0 ? 1 : 0);
  }
  return (known & 1) != 0;
}

bool HasDivertedAnything() { return ModeOf(InState("shadow")) != 0; }

Path ShadowOf(const Place& place) { return InState("shadow", place.path); }

void Descend(Place& place, const char* name) {
  const bool in_real_folder = place.actual == place.path;
  place.actual = place.path = Path(place.path.c_str(), "/", name);
  const Path shadow = ShadowOf(place);
  const mode_t mode = ModeOf(shadow);
  if (S_ISFIFO(mode)) {
    place.actual = Nothing();
  } else if (S_ISLNK(mode) && After(ReadLink(shadow).c_str(), kAlias) != nullptr) {
    place.actual = Path(After(ReadLink(shadow).c_str(), kAlias));
  } else if (!in_real_folder || (mode != 0 && !(S_ISDIR(mode) && S_ISDIR(ModeOf(place.path))))) {
    place.actual = shadow;
  }
  place.mode = ModeOf(place.actual);
  place.is_rerouted = place.is_rerouted || !(place.actual == place.path);
}

bool Locate(int folder, const char* name, bool follow, Place& place) {
  Path pending;
  if (*name != '/' && folder == AT_FDCWD) {
    if (*name == '\0' || getcwd(pending.data(), PATH_MAX) == nullptr) return false;
  } else if (*name != '/') {
    std::snprintf(pending.data(), PATH_MAX, "/proc/self/fd/%d", folder);
    pending = ReadLink(pending);
    if (*pending.c_str() != '/') return false;
  }
  if (*name != '/' && *name != '\0') pending.Append("/");
  pending = KnownAs(Path(pending.c_str(), name));
  place = Place{.path = Path(), .actual = Path(), .mode = S_IFDIR};
  int links = 0;
  // Starts again from the root, with `rest` after `start`.
  const auto restart = [&](const Path& start, const char* rest) {
    pending = Path(start.c_str(), "/", rest);
    place.actual = place.path = Path();
    place.mode = S_IFDIR;
    return pending.data();
  };
  for (char* rest = pending.data(); *(rest += std::strspn(rest, "/")) != '\0';) {
    const char* part = rest;
    rest += std::strcspn(rest, "/");
    if (*rest != '\0') *rest++ = '\0';
    const bool is_last = rest[std::strspn(rest, "/")] == '\0';
    if (std::strcmp(part, "..") == 0) {
      rest = restart(Parent(place.path), rest);
    } else if (std::strcmp(part, ".") != 0) {
      Descend(place, part);
      if (place.path == Path("/proc")) return false;
      if (S_ISLNK(place.mode) && (follow || !is_last)) {
        if (++links > kMostLinks) return false;
        const Path target = KnownAs(ReadLink(place.actual));
        const Path from = *target.c_str() == '/' ? Path() : Parent(place.path);
        rest = restart(Path(from.c_str(), "/", target.c_str()), rest);
      } else if (!is_last && !S_ISDIR(place.mode)) {
        place.path = Path(place.path.c_str(), "/", rest);
        place.actual = Path(place.actual.c_str(), "/", rest);
        place.mode = 0;
        break;
      }
    }
  }
  return true;
}

void NoteMade(const Path& path) {
  if (IsMade(path) || IsExempt(path)) return;
  const Path marker = MarkerOf(path);
  MakeParents(marker);
  close(open(marker.c_str(), O_WRONLY | O_CREAT, 0600));
}

int ToCreate(Place& place) { return place.mode != 0 || Claim(place) ? 0 : MakeRoom(place); }

int ToWrite(Place& place, int open_flags) {
  if (place.mode == 0) return (open_flags & O_CREAT) != 0 ? ToCreate(place) : 0;
  const Path shadow = ShadowOf(place);
  if (place.actual == shadow || !S_ISREG(place.mode) || Claim(place)) return 0;
  if (access(place.actual.c_str(), W_OK) != 0) return errno;
  Path draft;
  std::snprintf(draft.data(), PATH_MAX, "%.4000s/draft-%ld", JobFolder(), syscall(SYS_gettid));
  int error = Copy(place.actual, draft, (open_flags & O_TRUNC) == 0);
  if (error == 0) {
    if (!(place.actual == place.path)) unlink(shadow.c_str());
    MakeParents(shadow);
    // Of two processes that get here at once, both use the first one's copy.
    error = ErrorOf(link(draft.c_str(), shadow.c_str()));
  }
  unlink(draft.c_str());
  place.actual = shadow;
  place.is_rerouted = true;
  return error == EEXIST ? 0 : error;
}

bool ToDescribe(Place& place) {
  if (place.mode == 0 || place.actual == ShadowOf(place) || Claim(place)) return true;
  struct stat status;
  return S_ISREG(place.mode) && lstat(place.actual.c_str(), &status) == 0 &&
         status.st_size < kLargeBytes && ToWrite(place, O_RDWR) == 0;
}

int MakeFolder(Place& place, mode_t mode) {
  const bool comes_back = place.actual == Nothing() && S_ISDIR(ModeOf(place.path));
  if (const int error = ToCreate(place)) return error;
  if (place.mode != 0) return EEXIST;
  if (mkdir(place.actual.c_str(), mode) != 0) return errno;
  if (!comes_back) return 0;
  // An older folder comes back without what it held.
  return ForEachName(place.path, [&](const char* name) {
    return ErrorOf(mkfifo(Path(place.actual.c_str(), "/", name).c_str(), 0600));
  });
}

int Remove(Place& place, bool folder) {
  if (place.mode == 0) return ENOENT;
  if (S_ISDIR(place.mode) != folder) return folder ? ENOTDIR : EISDIR;
  if (const int error = folder ? CheckEmpty(place) : 0) return error;
  if (!Claim(place)) return Hide(place);
  // A folder that looks empty may still hold somebody else's files.
  if ((folder ? rmdir : unlink)(place.path.c_str()) != 0)
    return errno == ENOTEMPTY ? Hide(place) : errno;
  RemoveTree(ShadowOf(place));
  Release(place.path);
  return 0;
}

int Link(Place& source, Place& target) {
  if (source.mode == 0 || target.mode != 0) return source.mode == 0 ? ENOENT : EEXIST;
  if (S_ISDIR(source.mode)) return EPERM;
  if (IsOwn(source) && Claim(target))
    return ErrorOf(link(source.path.c_str(), target.path.c_str()));
  return Share(source, target);
}

int Move(Place& source, Place& target) {
  if (source.mode == 0) return ENOENT;
  if (source.path == target.path) return 0;
  const bool is_folder = S_ISDIR(source.mode);
  if (target.mode != 0 && S_ISDIR(target.mode) != is_folder) return is_folder ? ENOTDIR : EISDIR;
  if (const int error = is_folder && target.mode != 0 ? CheckEmpty(target) : 0) return error;
  if (IsWithin(target.path.c_str(), source.path.c_str())) return EINVAL;
  const bool is_plain = ModeOf(ShadowOf(source)) == 0 && ModeOf(ShadowOf(target)) == 0;
  if (is_plain && Claim(source) && Claim(target)) {
    if (rename(source.path.c_str(), target.path.c_str()) != 0) return errno;
    Release(source.path);
    if (is_folder) MoveMarkers(source.path, target.path);
    return 0;
  }
  if (is_folder) return MoveFolder(source, target);
  if (target.mode != 0 && IsMade(target.path)) Remove(target, false);
  const bool is_made = IsOwn(source);
  if (const int error = is_made ? MakeRoom(target) : Share(source, target)) return error;
  if (!is_made) return Hide(source);
  if (rename(source.path.c_str(), target.actual.c_str()) != 0) {
    if (const int error = Copy(source.path, target.actual)) return error;
    unlink(source.path.c_str());
  }
  Release(source.path);
  return 0;
}

}  // namespace dryrun::preload::files
