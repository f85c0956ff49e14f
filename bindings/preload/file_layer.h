// python/dryrun/files/layer.py for native code: the same rules, over the same two trees.
//
// Paths are fixed buffers, because these functions run between a program's fork and exec. All
// but IsOn call the C library's file functions, and so need a Bypass. Those that return a number
// return 0, or an errno value.
#pragma once

#include <sys/types.h>

#include <array>
#include <climits>

namespace dryrun::preload::files {

class Path {
 public:
  explicit Path(const char* first = "", const char* second = "", const char* third = "");
  void Append(const char* text);
  void RemoveLastName();
  const char* c_str() const { return text_.data(); }
  char* data() { return text_.data(); }
  bool operator==(const Path& other) const;

 private:
  // One more than the kernel takes, so that it refuses a path that was cut short.
  std::array<char, PATH_MAX + 1> text_;
};

struct Place {
  // Absolute, and with no link before its last name. Empty for the root.
  Path path;
  // What answers for it on the real file system.
  Path actual;
  // Of `actual`, or 0 if there is nothing.
  mode_t mode = 0;
  // Whether the name that the program gave would lead the kernel elsewhere.
  bool is_rerouted = false;
};

// While one exists, this thread's calls reach the real files.
class Bypass {
 public:
  Bypass();
  Bypass(const Bypass&) = delete;
  Bypass& operator=(const Bypass&) = delete;
  ~Bypass();
  static void Set(bool on);

 private:
  bool before_;
};

// Whether this process is in a job that has no kernel view, and this thread has no Bypass.
bool IsOn();
bool HasDivertedAnything();

// Resolves `name` as the kernel would, if the layer's changes were real. An empty name means the
// descriptor `folder` itself. Returns false if the name is best left to the kernel.
bool Locate(int folder, const char* name, bool follow, Place& place);
void Descend(Place& place, const char* name);
Path ShadowOf(const Place& place);

// Each points `place.actual` at where the change must be made.
int ToCreate(Place& place);
int ToWrite(Place& place, int open_flags);
// For a mode, an owner or a time. Returns false if the change is not worth a copy.
bool ToDescribe(Place& place);

void NoteMade(const Path& path);
int MakeFolder(Place& place, mode_t mode);
int Remove(Place& place, bool folder);
int Link(Place& source, Place& target);
int Move(Place& source, Place& target);

}  // namespace dryrun::preload::files
