#include "bindings/python/python_sites.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bindings/python/interpreter_frames.h"
#include "simulator/session.h"

namespace dryrun::python {
namespace {

namespace py = pybind11;

constexpr uint64_t kFirstHash = 0x9e3779b97f4a7c15;

// Written during start-up, with the GIL.
struct Rules {
  // Python makes a script's path absolute, and reports name it as the user did.
  std::string script_path;
  std::string script_name;
  std::vector<std::string> framework_folders;
  // Parts of those that read values for their own ends.
  std::vector<std::string> library_folders;
  std::string standard_library;
  // "file ending:function"; either part may be empty.
  std::vector<std::pair<std::string, std::string>> quiet_frames;
  // Frames from this code outwards only start the program.
  py::object launcher_code;
  // The methods through which every module is run, and has its weights converted.
  py::object call_code;
  py::object convert_code;
  // Given each module of a model and its ScopeId when the model first runs. It must be native code,
  // because it is called in the middle of an operator.
  py::object on_first_call;
};

struct KnownModule {
  ScopeId scope = ScopeId::kNone;
  bool called = false;
};

struct State {
  Rules rules;
  // Never held while waiting for the GIL.
  std::mutex mutex;
  absl::flat_hash_map<PyObject*, KnownModule> modules;
  // By the hash of the frames' bytecode offsets, which is cheap to take.
  absl::flat_hash_map<uint64_t, StackId> stacks;
};

State& GetState() {
  static auto* const state = new State;
  return *state;
}

// Paths need not be valid Unicode, but protobuf's strings must.
std::string Text(py::handle string) {
  return py::bytes(string.attr("encode")("utf-8", "backslashreplace"));
}

uint64_t Mix(uint64_t hash, const PyCodeObject* code, int position) {
  const uint64_t place =
      reinterpret_cast<uintptr_t>(code) ^ (static_cast<uint64_t>(position) << 44);
  const absl::uint128 product = absl::uint128(hash ^ place) * 0xdcb22ca68cb134ed;
  return absl::Uint128High64(product) ^ absl::Uint128Low64(product);
}

// A command that an installer wrote, such as bin/accelerate, only calls its package's main().
bool IsConsoleScript(const std::string& file) {
  const std::filesystem::path path(file);
  return path.parent_path().filename() == "bin" && path.extension() != ".py";
}

Frame::Origin OriginOf(const std::string& file, const Rules& rules) {
  const auto contains_file = [&file](const auto& folder) { return absl::StartsWith(file, folder); };
  if (std::ranges::any_of(rules.framework_folders, contains_file)) return Frame::Origin::kFramework;
  if (absl::StrContains(file, "/site-packages/") || absl::StrContains(file, "/dist-packages/") ||
      IsConsoleScript(file)) {
    return Frame::Origin::kLibrary;
  }
  return contains_file(rules.standard_library) ? Frame::Origin::kFramework : Frame::Origin::kUser;
}

bool IsCode(const InterpreterFrame& frame, const py::object& code) {
  return reinterpret_cast<PyObject*>(frame.code()) == code.ptr();
}

// Tells a frame's expressions apart. An offset moves when the interpreter specialises a call.
uint64_t MixExpression(uint64_t hash, const InterpreterFrame& at) {
#if PY_VERSION_HEX >= 0x030B0000
  int line = 0;
  int column = 0;
  int end_line = 0;
  int end_column = 0;
  PyCode_Addr2Location(at.code(), at.offset(), &line, &column, &end_line, &end_column);
  for (const int part : {line, column, end_line, end_column}) hash = Mix(hash, at.code(), part);
  return hash;
#else
  return Mix(hash, at.code(), at.offset());
#endif
}

StackId InternCurrentStack(const Rules& rules) {
  uint64_t hash = kFirstHash;
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;
  Frames frames;
  for (auto at = InterpreterFrame::Innermost(); at && !IsCode(at, rules.launcher_code);
       at = at.Caller()) {
    // Kept for good: the hash is of its address, which other code must never reuse.
    Py_INCREF(at.code());
    Frame frame{.file = Text(at.code()->co_filename),
                .line = PyCode_Addr2Line(at.code(), at.offset()),
                .function = Text(at.code()->co_name)};
    hash = MixExpression(hash, at);
    frame.origin = OriginOf(frame.file, rules);
    if (frame.file == rules.script_path) frame.file = rules.script_name;
    frame.reads_for_itself = std::ranges::any_of(
        rules.library_folders,
        [&frame](const auto& folder) { return frame.file.starts_with(folder); });
    frame.quiet = std::ranges::any_of(rules.quiet_frames, [&frame](const auto& quiet) {
      return absl::EndsWith(frame.file, quiet.first) &&
             (quiet.second.empty() || frame.function == quiet.second);
    });
    frames.push_back(std::move(frame));
  }
  return InternStack(hash, [frames = std::move(frames)] { return frames; });
}

StackId CurrentStack(uint64_t hash, State& state) {
  std::unique_lock lock(state.mutex);
  if (const auto known = state.stacks.find(hash); known != state.stacks.end()) return known->second;
  lock.unlock();
  const StackId stack = InternCurrentStack(state.rules);
  lock.lock();
  return state.stacks[hash] = stack;
}

void Learn(py::handle module, const std::string& name, bool called, State& state,
           absl::flat_hash_set<PyObject*>& seen) {
  if (module.is_none() || !seen.insert(module.ptr()).second) return;
  const ScopeId scope = InternScope(name);
  std::unique_lock lock(state.mutex);
  const bool is_new =
      state.modules.insert_or_assign(module.ptr(), KnownModule{scope, called}).second;
  lock.unlock();
  if (is_new) {
    py::weakref(module, py::cpp_function([key = module.ptr(), &state](py::handle reference) {
                  reference.dec_ref();
                  const std::scoped_lock forget_lock(state.mutex);
                  state.modules.erase(key);
                }))
        .release();
  }
  if (called) state.rules.on_first_call(module, static_cast<uint32_t>(scope));
  const py::object children = py::getattr(module, "__dict__").attr("get")("_modules");
  if (!py::isinstance<py::dict>(children)) return;
  for (const auto& [child_name, child] : py::dict(children)) {
    Learn(child, absl::StrCat(name, ".", Text(py::str(child_name))), called, state, seen);
  }
}

// A module is named by its path from the outermost one that was running when it was first seen.
ScopeId ScopeOf(PyObject* innermost, PyObject* outermost, bool called, State& state) {
  std::unique_lock lock(state.mutex);
  const auto root = state.modules.find(outermost);
  if (root == state.modules.end() || (called && !root->second.called)) {
    const ScopeId known_as = root == state.modules.end() ? ScopeId::kNone : root->second.scope;
    lock.unlock();
    {
      const py::gil_scoped_acquire gil;
      absl::flat_hash_set<PyObject*> seen;
      Learn(outermost, known_as == ScopeId::kNone ? Py_TYPE(outermost)->tp_name : NameOf(known_as),
            called, state, seen);
    }
    lock.lock();
  }
  const auto found = state.modules.find(innermost);
  return found != state.modules.end() ? found->second.scope : state.modules[outermost].scope;
}

Site PythonSite() {
  State& state = GetState();
  const Rules& rules = state.rules;
  uint64_t hash = kFirstHash;
  PyObject* innermost = nullptr;
  PyObject* outermost = nullptr;
  Site site;
  for (auto at = InterpreterFrame::Innermost(); at && !IsCode(at, rules.launcher_code);
       at = at.Caller()) {
    hash = Mix(hash, at.code(), at.offset());
    const bool converts = IsCode(at, rules.convert_code);
    if (!converts && !IsCode(at, rules.call_code)) continue;
    outermost = at.first_argument();
    if (innermost != nullptr) continue;
    innermost = outermost;
    site.converting_weights = converts;
  }
  site.stack = CurrentStack(hash, state);
  if (innermost != nullptr && outermost != nullptr) {
    site.scope = ScopeOf(innermost, outermost, !site.converting_weights, state);
  }
  return site;
}

}  // namespace

void BindSites(py::module_& module) {
  SetSiteSource(PythonSite);
  Rules& rules = GetState().rules;
  module.def("name_script", [](const py::str& path, const py::str& name) {
    GetState().rules.script_path = Text(path);
    GetState().rules.script_name = Text(name);
  });
  module.def("set_standard_library",
             [&rules](const std::string& folder) { rules.standard_library = folder; });
  module.def("add_framework_folder",
             [&rules](const std::string& folder) { rules.framework_folders.push_back(folder); });
  module.def("add_library_folder",
             [&rules](const std::string& folder) { rules.library_folders.push_back(folder); });
  module.def("add_quiet_frame", [&rules](const std::string& file, const std::string& function) {
    rules.quiet_frames.emplace_back(file, function);
  });
  module.def("set_launcher", [&rules](py::object code) { rules.launcher_code = std::move(code); });
  module.def("watch_modules",
             [&rules](py::object call_code, py::object convert_code, py::object on_first_call) {
               rules.on_first_call = std::move(on_first_call);
               rules.call_code = std::move(call_code);
               rules.convert_code = std::move(convert_code);
             });
  module.def("current_location", [] { return LocationOf(PythonSite().stack); });
}

}  // namespace dryrun::python
