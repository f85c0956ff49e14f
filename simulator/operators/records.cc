#include "simulator/operators/records.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "simulator/catalogue.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

struct RecordIndex {
  absl::flat_hash_map<absl::string_view, const OperatorRecord*> by_name;
  // Longest first.
  std::vector<absl::string_view> patterns;
  absl::flat_hash_map<absl::string_view, std::string> by_cann_name;
};

const RecordIndex& GetRecordIndex() {
  static const RecordIndex* const index = [] {
    auto* made = new RecordIndex;
    for (const OperatorRecord& record : BuiltInRecords().record()) {
      const std::vector<absl::string_view> names = Words(record.name());
      for (const absl::string_view name : names) {
        made->by_name[name] = &record;
        if (name.size() > 1 && name.back() == '*') made->patterns.push_back(name);
      }
      for (const absl::string_view cann_name : Words(record.cann_name())) {
        made->by_cann_name.try_emplace(cann_name, names[0]);
      }
    }
    std::ranges::sort(made->patterns, std::greater(), &absl::string_view::size);
    return made;
  }();
  return *index;
}

const OperatorRecord* RecordCalled(absl::string_view name) {
  const auto found = GetRecordIndex().by_name.find(name);
  return found == GetRecordIndex().by_name.end() ? nullptr : found->second;
}

const OperatorRecord* BuiltInRecordFor(absl::string_view name) {
  for (const absl::string_view form : {name, absl::StripSuffix(name, "_")}) {
    if (const OperatorRecord* record = RecordCalled(form)) return record;
  }
  for (const absl::string_view pattern : GetRecordIndex().patterns) {
    if (NameMatches(pattern, name)) return RecordCalled(pattern);
  }
  return nullptr;
}

void MergeRecord(const OperatorRecord& record, OperatorRecord& merged) {
  if (const OperatorRecord* base = RecordCalled(record.base())) MergeRecord(*base, merged);
  if (record.unchecked()) {
    for (Behaviour* behaviour : {merged.mutable_ascend(), merged.mutable_cuda()}) {
      behaviour->clear_takes();
      behaviour->clear_most_dimensions();
      behaviour->clear_limit();
    }
  }
  merged.MergeFrom(record);
}

std::vector<absl::string_view> ExpressionsOf(const Behaviour& behaviour) {
  std::vector<absl::string_view> texts = {behaviour.host_when(), behaviour.legacy_when(),
                                          behaviour.layout(), behaviour.side_stream_bytes(),
                                          behaviour.copies()};
  for (const Dtypes& takes : behaviour.takes()) texts.push_back(takes.when());
  for (const Limit& limit : behaviour.limit())
    texts.insert(texts.end(), {limit.when(), limit.holds()});
  for (const Timing& time : behaviour.time())
    texts.insert(texts.end(), {time.when(), time.seconds()});
  for (const ResultRule& rule : behaviour.result()) {
    texts.insert(texts.end(), {rule.when(), rule.shape(), rule.dtype(), rule.format()});
  }
  for (const Workspace& rule : behaviour.workspace()) {
    texts.insert(texts.end(), {rule.when(), rule.cast_to(), rule.casts(), rule.result_dtype(),
                               rule.unpadded(), rule.recorded()});
    texts.insert(texts.end(), rule.temporary().begin(), rule.temporary().end());
  }
  return texts;
}

}  // namespace

std::vector<absl::string_view> Words(absl::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

bool NameMatches(absl::string_view pattern, absl::string_view name) {
  return absl::ConsumeSuffix(&pattern, "*") ? absl::StartsWith(name, pattern) : name == pattern;
}

const Records::Found& Records::Find(absl::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = found_.try_emplace(name);
  Found& found = entry->second;
  if (!is_new) return found;
  found.record = *RecordCalled("*");
  if (const OperatorRecord* own = BuiltInRecordFor(name)) MergeRecord(*own, found.record);
  const auto covers = [name](absl::string_view pattern) {
    return NameMatches(pattern, name) || pattern == absl::StripSuffix(name, "_");
  };
  for (const OperatorRecord& record : profile_->record()) {
    if (std::ranges::any_of(Words(record.name()), covers)) MergeRecord(record, found.record);
  }
  found.behaviour = &BehaviourOf(found.record);
  for (const std::string& text : found.record.let()) {
    const Expression* definition = ValueOrThrow(ParseDefinition(text));
    found.definitions[definition->word] = definition;
  }
  return found;
}

const Behaviour* Records::OwnBehaviour(absl::string_view name) const {
  const OperatorRecord* record = BuiltInRecordFor(name);
  return record == nullptr ? nullptr : &BehaviourOf(*record);
}

const Behaviour& Records::BehaviourOf(const OperatorRecord& record) const {
  return profile_->device_type() == "cuda" ? record.cuda() : record.ascend();
}

const std::string* Records::NameOfCannFunction(absl::string_view cann_name) {
  const auto found = GetRecordIndex().by_cann_name.find(cann_name);
  return found == GetRecordIndex().by_cann_name.end() ? nullptr : &found->second;
}

absl::Status Records::Check(const OperatorRecord& record) {
  if (Words(record.name()).empty()) return absl::InvalidArgumentError("a record has no name");
  absl::Status status;
  if (!record.base().empty() && RecordCalled(record.base()) == nullptr) {
    status = absl::InvalidArgumentError(absl::StrCat("there is no base ", record.base()));
  }
  for (const std::string& text : record.let()) status.Update(ParseDefinition(text).status());
  for (const std::vector<absl::string_view>& texts :
       {ExpressionsOf(record.ascend()),
        ExpressionsOf(record.cuda()),
        {record.multiply_adds(), record.bytes_moved()}}) {
    for (const absl::string_view text : texts) {
      if (!text.empty()) status.Update(ParseExpression(text).status());
    }
  }
  if (status.ok()) return status;
  return absl::InvalidArgumentError(
      absl::StrCat("the record of ", record.name(), ": ", status.message()));
}

}  // namespace dryrun
