// What the suites share.
#pragma once

#include <cstdlib>
#include <fstream>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "simulator/simulator.h"
#include "tracing/report.h"
#include "tracing/status.h"

#define EXPECT_OK(...) EXPECT_EQ((__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ((__VA_ARGS__), absl::OkStatus())

namespace dryrun {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

// "OK" if there is none.
inline std::string ErrorOf(const absl::Status& status) {
  return status.ok() ? "OK" : std::string(status.message());
}

template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

// Null unsets the variable.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    Set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { Set(old_ ? old_->c_str() : nullptr); }

  void Set(const char* value) const {
    if (value == nullptr) {
      unsetenv(name_);
    } else {
      setenv(name_, value, /*replace=*/1);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

inline std::string WriteFile(const std::string& name, const std::string& contents) {
  std::string path = ::testing::TempDir() + name;
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

// A 910B3 with 110 MiB, of which the runtime holds 10.
inline std::string TinyCard() {
  return WriteFile("tiny.textproto", R"(base: "910b3" memory: "110MiB" runtime_overhead: "10MiB")");
}

inline std::shared_ptr<Simulator> MakeSimulator(SimulatorOptions options = {}) {
  return ValueOrThrow(Simulator::Create(std::move(options)));
}

inline StackId StackOf(const Frames& frames) {
  static uint64_t hash = 0;
  return InternStack(++hash, [frames] { return frames; });
}

inline Context At(const std::string& file, int line) {
  return {.site = {.stack = StackOf({{.file = file, .line = line}})}};
}

inline TensorSpec Half(Shape shape) { return {std::move(shape), "float16", 2}; }
inline TensorSpec Float(Shape shape) { return {std::move(shape), "float32", 4}; }

// The request whose block on an Ascend card is exactly `block` bytes.
constexpr Bytes Unpadded(Bytes block) { return block - 32; }

}  // namespace dryrun
