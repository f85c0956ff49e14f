// dryrun._core: the simulator for Python. Messages cross as serialised protobuf.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>

#include "bindings/mindspore/virtual_cann.h"
#include "bindings/python/kernels.h"
#include "bindings/python/last_words.h"
#include "bindings/python/python_sites.h"
#include "google/protobuf/descriptor.pb.h"
#include "simulator/analysis/analysis.h"
#include "simulator/catalogue.h"
#include "simulator/cluster_report.h"
#include "simulator/profile.pb.h"
#include "simulator/ranks.h"
#include "simulator/replay/replay.h"
#include "simulator/session.h"
#include "tracing/diff.h"
#include "tracing/report.h"
#include "tracing/status.h"
#include "tracing/trace_file.h"
#include "tracing/verdict.h"

namespace dryrun::python {
namespace {

namespace py = pybind11;
// Unlike a string, it crosses in the file system's own encoding.
using Path = std::filesystem::path;

template <typename Message>
Message Parse(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) throw py::value_error("damaged " + message.GetTypeName());
  return message;
}

py::bytes Serialize(const google::protobuf::Message& message) {
  return message.SerializeAsString();
}

// Protobuf's strings must be valid UTF-8, and a file name within a text may not be.
std::string Printable(const py::str& text) {
  return py::bytes(text.attr("encode")("utf-8", "backslashreplace"));
}

// Through sys.stderr, which notebooks and test runners replace.
void WarnInPython(absl::string_view text) {
  const py::gil_scoped_acquire gil;
  const py::object message = py::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
  PySys_FormatStderr("%U", message.ptr());
}

// Turns a function of (Device&, args...) into a method of Simulator that takes the card's index.
template <typename... Args>
auto OnDevice(absl::Status (*function)(Device&, Args...)) {
  return [function](Simulator& simulator, int index, Args... args) {
    ThrowIfError(
        simulator.WithDevice(index, [&](Device& device) { return function(device, args...); }));
  };
}

template <typename Result>
auto FromDevice(Result (*function)(Device&)) {
  return [function](Simulator& simulator, int index) {
    Result result{};
    ThrowIfError(simulator.WithDevice(index, [&](Device& device) {
      result = function(device);
      return absl::OkStatus();
    }));
    return result;
  };
}

void BindAllocatorControls(py::class_<Simulator, std::shared_ptr<Simulator>>& simulator) {
  simulator
      .def("memory_fraction",
           FromDevice(+[](Device& device) { return device.allocator().config().memory_fraction; }))
      .def("set_memory_fraction", OnDevice(+[](Device& device, double fraction) {
             device.allocator().SetMemoryFraction(fraction);
             return absl::OkStatus();
           }))
      .def("configure_allocator",
           [](Simulator& self, int index, const std::string& settings) {
             AllocatorConfig config =
                 ValueOrThrow(ParseAllocatorConfig(self.card().profile(), settings));
             ThrowIfError(self.WithDevice(index, [&config](Device& device) {
               const AllocatorConfig& before = device.allocator().config();
               config.memory_fraction = std::min(config.memory_fraction, before.memory_fraction);
               device.allocator().Configure(config);
               return absl::OkStatus();
             }));
           })
      .def("retain_pool", OnDevice(+[](Device& device, int64_t pool, bool lend, bool no_split) {
             device.allocator().RetainPool(PoolId{pool}, {lend, no_split});
             return absl::OkStatus();
           }))
      .def("release_pool", OnDevice(+[](Device& device, int64_t pool) {
             device.allocator().ReleasePool(PoolId{pool});
             return absl::OkStatus();
           }))
      .def("begin_pool", OnDevice(+[](Device& device, int64_t pool) {
             device.BeginPool(PoolId{pool});
             return absl::OkStatus();
           }))
      .def("end_pool", OnDevice(+[](Device& device, int64_t pool) {
             device.EndPool(PoolId{pool});
             return absl::OkStatus();
           }))
      .def("begin_capture", OnDevice(+[](Device& device, int64_t stream, int64_t pool) {
             return device.BeginCapture(StreamId{stream}, PoolId{pool});
           }))
      .def("end_capture", OnDevice(+[](Device& device, int64_t stream) {
             return device.EndCapture(StreamId{stream});
           }))
      .def("set_job_tokens", OnDevice(+[](Device& device, int64_t tokens) {
             device.analysis().clock().set_job_tokens(tokens);
             return absl::OkStatus();
           }))
      .def("busy_until", FromDevice(+[](Device& device) { return device.timeline().AllDoneAt(); }))
      .def("capturing", FromDevice(+[](Device& device) { return device.capturing(); }));
}

void BindSimulator(py::module_& module) {
  py::class_<Simulator, std::shared_ptr<Simulator>> simulator(module, "Simulator");
  simulator
      .def(py::init([](const Path& device, int level, bool raise_oom, std::optional<Bytes> budget,
                       bool strict, std::optional<int64_t> max_compilations,
                       std::optional<Bytes> margin, bool transfer, std::string stack,
                       const std::vector<Path>& overlays, std::string torch_npu,
                       std::string pytorch, bool report_refusals, bool fail_on_findings) {
             return ValueOrThrow(
                 Simulator::Create({.device = device.string(),
                                    .level = level,
                                    .oom = raise_oom ? OomPolicy::kRaise : OomPolicy::kReport,
                                    .budget = budget,
                                    .strict = strict,
                                    .max_compilations = max_compilations,
                                    .warn = WarnInPython,
                                    .margin = margin,
                                    .transfer = transfer,
                                    .card = {std::move(stack),
                                             {overlays.begin(), overlays.end()},
                                             std::move(torch_npu),
                                             std::move(pytorch)},
                                    .report_refusals = report_refusals,
                                    .fail_on_findings = fail_on_findings}));
           }),
           py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("margin") = py::none(), py::arg("transfer") = false, py::arg("stack") = "",
           py::arg("overlays") = std::vector<Path>(), py::arg("torch_npu") = "",
           py::arg("pytorch") = "", py::arg("report_refusals") = false,
           py::arg("fail_on_findings") = false)
      .def("profile", [](const Simulator& self) { return Serialize(self.card().profile()); })
      .def("check_allocator_settings",
           [](const Simulator& self) {
             const Profile& profile = self.card().profile();
             ValueOrThrow(ParseAllocatorConfig(
                 profile, ValueOrThrow(AllocatorSettingsFromEnvironment(profile))));
           })
      .def(
          "complete_step",
          [](Simulator& self, int kind) { self.CompleteStep(static_cast<StepKind>(kind)); },
          py::arg("kind") = 0)
      .def("restart_steps", &Simulator::RestartSteps)
      .def("record_inputs", &Simulator::RecordInputs)
      .def_property("jit_compile", &Simulator::jit_compile, &Simulator::set_jit_compile)
      .def_property("internal_formats", &Simulator::internal_formats,
                    &Simulator::set_internal_formats)
      .def("record_graph_event",
           [](Simulator& self, int kind, const std::string& location, const std::string& reason) {
             self.Record({static_cast<GraphCompilerEvent::Kind>(kind), location, reason});
           })
      .def("add_note", [](Simulator& self, const py::str& text) { self.AddNote(Printable(text)); })
      .def("note",
           [](Simulator& self, const std::string& code, const py::str& text) {
             self.AddNote(code, Severity::kCaveat, Printable(text));
           })
      .def("warn",
           [](Simulator& self, const std::string& code, const py::str& text) {
             self.AddNote(code, Severity::kWarning, Printable(text));
           })
      .def("add_diversion", &Simulator::AddDiversion)
      .def("start_trace",
           [](Simulator& self, const Path& path) { ThrowIfError(self.StartTrace(path)); })
      .def("stop_trace", [](Simulator& self) { ThrowIfError(self.StopTrace()); })
      .def("start_kernel_trace",
           [](Simulator& self, const Path& path) { ThrowIfError(self.StartKernelTrace(path)); })
      .def("stop_kernel_trace", [](Simulator& self) { ThrowIfError(self.StopKernelTrace()); })
      .def("keep_history", &Simulator::KeepHistory)
      .def("prepare", PrepareKernel)
      .def("collective_seconds", TimeCollective)
      .def("snapshot",
           [](Simulator& self, bool with_history) {
             Snapshot snapshot;
             ThrowIfError(self.TakeSnapshot(with_history, snapshot));
             return Serialize(snapshot);
           })
      .def("has_settled", &Simulator::HasSettled)
      .def("progress",
           [](Simulator& self) {
             const Simulator::Progress progress = self.progress();
             return std::tuple(progress.steps, progress.launches, progress.peak_reserved);
           })
      .def("report", [](Simulator& self, int outcome, const std::string& error) {
        return Serialize(self.MakeReport(static_cast<Outcome>(outcome), error));
      });
  BindAllocatorControls(simulator);
  module.def("attach", Attach);
  module.def("detach", Detach);
  module.def("keep_last_words", KeepLastWords);
  module.attr("COLLECT_SIGNAL") = CollectSignal();
}

void BindMessages(py::module_& module) {
  module.def("file_descriptors", [] {
    std::vector<py::bytes> files;
    for (const auto* type : {Report::descriptor(), Snapshot::descriptor(),
                             OperatorRecord::descriptor(), Profile::descriptor()}) {
      google::protobuf::FileDescriptorProto file;
      type->file()->CopyTo(&file);
      files.push_back(Serialize(file));
    }
    return files;
  });
  module.def("built_in_profiles", [] {
    std::vector<py::bytes> profiles;
    for (const Card& card : Card::BuiltIn()) profiles.push_back(Serialize(card.profile()));
    return profiles;
  });
  module.def("built_in_cards", [] { return Serialize(BuiltInCards()); });
  module.def("built_in_records", [] { return Serialize(BuiltInRecords()); });
  module.def("operator_of_cann_function",
             [](const std::string& name) { return Card::OperatorOfCannFunction(name); });
  module.def("render_text",
             [](const std::string& bytes) { return RenderText(Parse<Report>(bytes)); });
  module.def("render_json",
             [](const std::string& bytes) { return RenderJson(Parse<Report>(bytes)); });
  module.def("exit_status",
             [](const std::string& bytes) { return ExitStatus(Parse<Report>(bytes)); });
  module.def(
      "with_note",
      [](const std::string& bytes, const std::string& code, const py::str& text, bool warning) {
        auto report = Parse<Report>(bytes);
        AddNote(code, warning ? Note::WARNING : Note::CAVEAT, Printable(text), report);
        return Serialize(report);
      },
      py::arg(), py::arg(), py::arg(), py::arg("warning"));
  module.def("step_limit_text",
             [](const std::string& bytes) { return StepLimitText(Parse<Report>(bytes)); });
  module.attr("KNOWN_UNCERTAINTY") = kKnownUncertainty;
  module.def("read_trace", [](const Path& path) {
    Snapshot snapshot;
    ThrowIfError(ReadTrace(path, snapshot));
    return Serialize(snapshot);
  });
  module.def("replay", [](const std::string& snapshot, const std::optional<Path>& device,
                          std::optional<std::string> alloc_conf, std::string recorded) {
    return Serialize(ValueOrThrow(ReplaySnapshot(
        Parse<Snapshot>(snapshot), {device ? std::optional(device->string()) : std::nullopt,
                                    std::move(alloc_conf), std::move(recorded)})));
  });
  module.attr("REPORT_FORMAT_VERSION") = kReportFormatVersion;
  module.def("compare", [](const std::string& before, const std::string& after, Bytes bytes,
                           double percent, std::optional<int64_t> new_compilations) {
    const Diff diff = ValueOrThrow(
        Compare(Parse<Report>(before), Parse<Report>(after), {bytes, percent, new_compilations}));
    return std::pair(diff.markdown, diff.exit_status);
  });
  module.def("worst_rank",
             [](const std::string& bytes) { return Serialize(WorstRank(Parse<Report>(bytes))); });
  module.def("peak_parts",
             [](const std::string& bytes) { return AllPeakParts(Parse<Peak>(bytes)); });
  module.def("format_seconds", FormatSeconds);
  module.def("parse_bytes", [](const std::string& text) { return ValueOrThrow(ParseBytes(text)); });
  module.def("format_bytes", FormatBytes);
}

void BindCluster(py::module_& module) {
  module.attr("MAX_CARDS") = kMaxCards;
  module.attr("MAX_SIMULATED_RANKS") = kMaxSimulatedRanks;
  module.def("parse_ranks", [](const std::string& text, int cards) {
    return ValueOrThrow(ParseRanks(text, cards));
  });
  module.def("format_ranks", FormatRanks);
  module.def("merge_reports",
             [](const std::vector<std::tuple<int, bool, std::string>>& reports, int cards) {
               std::vector<RankOutcome> outcomes;
               outcomes.reserve(reports.size());
               for (const auto& [rank, reported, bytes] : reports) {
                 outcomes.push_back({rank, reported, Parse<Report>(bytes)});
               }
               return Serialize(MergeReports(outcomes, cards));
             });
  module.def("merge_processes",
             [](const std::vector<std::tuple<std::string, py::str, double, double>>& reports,
                const py::str& error) {
               if (reports.empty())
                 throw py::value_error("a job's verdict needs at least one report");
               std::vector<ProcessOutcome> processes;
               processes.reserve(reports.size());
               for (const auto& [bytes, name, started, ended] : reports) {
                 processes.push_back({Parse<Report>(bytes), Printable(name), started, ended});
               }
               return Serialize(MergeProcesses(processes, Printable(error)));
             });
}

void TranslateStatus(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const StatusError& error) {
    // The message may quote a file's name or contents, in any encoding.
    py::set_error(
        error.code() == absl::StatusCode::kInvalidArgument ? PyExc_ValueError : PyExc_RuntimeError,
        py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
  }
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(TranslateStatus);
  BindSimulator(module);
  BindMessages(module);
  BindCluster(module);
  BindSites(module);
  BindVirtualCann(module);
}

}  // namespace dryrun::python
