// Where in a program something happened. Stacks and scope names are interned once per process, so
// that recording a site costs two integers. Everything here is thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace dryrun {

enum class StackId : uint32_t { kUnknown = 0 };

// A named part of the model, such as "Llama.layers.0.mlp".
enum class ScopeId : uint32_t { kNone = 0 };

struct Site {
  StackId stack = StackId::kUnknown;
  ScopeId scope = ScopeId::kNone;
  // The scope's weights are being moved or cast, rather than run.
  bool converting_weights = false;
};

struct Frame {
  enum class Origin : uint8_t {
    kUser,
    kLibrary,    // an installed package
    kFramework,  // the tensor framework, the language's runtime, or this project
  };

  std::string file;
  int line = 0;
  std::string function;
  Origin origin = Origin::kUser;
  // The function prints a tensor or initialises parameters.
  bool quiet = false;
  bool native = false;
  // A part of the framework that, like a library, reads values for its own ends.
  bool reads_for_itself = false;
};

// Innermost first.
using Frames = std::vector<Frame>;

std::optional<StackId> FindStack(uint64_t hash);

// `symbolize` runs at most once, when the frames are first needed.
StackId InternStack(uint64_t hash, std::function<Frames()> symbolize);

const Frames& FramesOf(StackId stack);

// The innermost frame in the user's code. A program that is itself an installed package has none,
// and gets its innermost frame outside the framework. Null for an empty stack.
const Frame* UserFrame(StackId stack);

// "file:line" of UserFrame.
std::string LocationOf(StackId stack);

ScopeId InternScope(absl::string_view name);
std::string NameOf(ScopeId scope);

}  // namespace dryrun
