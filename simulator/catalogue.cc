#include "simulator/catalogue.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "tracing/status.h"

namespace dryrun {

// The build makes these from the files, apart from all code, so that new data compiles at once.
const char* CardsText();
const char* RecordsText();

namespace {

const Catalogue* ParseCatalogue(const char* text) {
  auto catalogue = std::make_unique<Catalogue>();
  ThrowIfError(ParseText(text, *catalogue));
  return catalogue.release();
}

}  // namespace

const Catalogue& BuiltInCards() {
  static const Catalogue* const catalogue = ParseCatalogue(CardsText());
  return *catalogue;
}

const Catalogue& BuiltInRecords() {
  static const Catalogue* const catalogue = ParseCatalogue(RecordsText());
  return *catalogue;
}

absl::Status ParseText(const std::string& text, google::protobuf::Message& message) {
  struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
    void RecordError(int line, int /*column*/, absl::string_view what) override {
#else
    void AddError(int line, int /*column*/, const std::string& what) override {
#endif
      status.Update(absl::InvalidArgumentError(absl::StrCat("line ", line + 1, ": ", what)));
    }
    absl::Status status;
  } error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.ParseFromString(text, &message);
  return error.status;
}

}  // namespace dryrun
