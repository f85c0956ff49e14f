// Passing a failed absl::Status on: by early return, or as an exception where a signature has no
// room for one.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace dryrun {

class StatusError : public std::runtime_error {
 public:
  explicit StatusError(const absl::Status& status)
      : std::runtime_error(std::string(status.message())), code_(status.code()) {}

  absl::StatusCode code() const { return code_; }

 private:
  absl::StatusCode code_;
};

inline void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw StatusError(status);
}

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

}  // namespace dryrun

#define DRYRUN_RETURN_IF_ERROR(expression)                                                    \
  do {                                                                                        \
    if (absl::Status dryrun_status = (expression); !dryrun_status.ok()) return dryrun_status; \
  } while (false)
