#include "simulator/profile.pb.h"
#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

TEST(AllocatorConfig, ReadsEveryKeyThatMovesMemory) {
  const AllocatorConfig config = ValueOrThrow(
      ConfigOf(kNpu,
               " max_split_size_mb : 128, max_non_split_rounding_mb:64,large_segment_size_mb:32,"
               "garbage_collection_threshold:0.6,per_process_memory_fraction:0.5,"
               "segment_size_mb:40,base_addr_aligned_kb:8,multi_stream_lazy_reclaim:True,"
               "throw_on_npumalloc_oom:True,pin_memory_expandable_segments:True,"
               "expandable_segments:False"));
  EXPECT_EQ(config.max_split_size, 128 * kMiB);
  EXPECT_EQ(config.max_non_split_rounding, 64 * kMiB);
  EXPECT_EQ(config.SegmentSize(2 * kMiB), 32 * kMiB);
  EXPECT_EQ(config.garbage_collection_threshold, 0.6);
  EXPECT_EQ(config.memory_fraction, 0.5);
  EXPECT_EQ(config.large_page, 40 * kMiB);
  EXPECT_EQ(config.expandable_alignment, 8 * kKiB);
  EXPECT_TRUE(config.lazy_reclaim && config.reject_early && config.expandable_pinned_memory);
  EXPECT_FALSE(config.expandable_segments);
  EXPECT_EQ(ConfigOf(kNpu, "large_segment_size_mb:32")->max_non_split_rounding, 32 * kMiB);
}

TEST(AllocatorConfig, AcceptsKeysThatMoveNone) {
  EXPECT_OK(ConfigOf(kNpu, "release_lock_on_npumalloc:True,pinned_mem_register:True").status());
  EXPECT_OK(ConfigOf(kCuda, "backend:native,pinned_num_register_threads:8").status());
}

TEST(AllocatorConfig, GigabytePagesAreForTheLargePool) {
  const AllocatorConfig config = ValueOrThrow(ConfigOf(kNpu, "page_size:1g"));
  EXPECT_EQ(config.SegmentSize(kMiB), 2 * kMiB);
  EXPECT_EQ(config.SegmentSize(kMiB + 512), kGiB);
  EXPECT_EQ(config.SegmentSize(kGiB + 512), 2 * kGiB);
}

TEST(AllocatorConfig, RoundsToDivisionsOfAPowerOfTwo) {
  const AllocatorConfig four = ValueOrThrow(ConfigOf(kNpu, "roundup_power2_divisions:4"));
  EXPECT_EQ(four.BlockSize(1200), 1536);  // too small to divide
  EXPECT_EQ(four.BlockSize(Unpadded(8 * kMiB)), 8 * kMiB);
  EXPECT_EQ(four.BlockSize(8 * kMiB), 10 * kMiB);  // the pad tips it over

  const AllocatorConfig table =
      ValueOrThrow(ConfigOf(kCuda, "roundup_power2_divisions:[256:2,512:8,>:4]"));
  EXPECT_EQ(table.BlockSize(9 * kMiB), 12 * kMiB);
  EXPECT_EQ(table.BlockSize(257 * kMiB), 384 * kMiB);
  EXPECT_EQ(table.BlockSize(513 * kMiB), 576 * kMiB);
  EXPECT_EQ(table.BlockSize(1025 * kMiB), 1280 * kMiB);
}

TEST(AllocatorConfig, RefusesBadSettings) {
  for (const auto& [settings, error] : std::vector<std::pair<const char*, const char*>>{
           {"colour:red", "Unrecognized key 'colour' in NPU allocator config."},
           {"backend:native", "Unrecognized key 'backend'"},
           {"expandable_segments", "expected ':'"},
           {"expandable_segments:true", "Expected 'True' or 'False'"},
           {"expandable_segments:True:False", "expected ','"},
           {"max_split_size_mb:19", "max_split_size_mb too small, must be >= 20"},
           {"max_split_size_mb:30,large_segment_size_mb:32", "must be >= 32"},
           {"max_split_size_mb:-1", "max_split_size_mb is invalid"},
           {"max_split_size_mb:99999999999999999999", "max_split_size_mb is invalid"},
           {"max_non_split_rounding_mb:19", "max_non_split_rounding_mb too small"},
           {"garbage_collection_threshold:0", "(0.0, 1.0)"},
           {"garbage_collection_threshold:1", "(0.0, 1.0)"},
           {"garbage_collection_threshold:nan", "(0.0, 1.0)"},
           {"per_process_memory_fraction:1.5", "[0.0, 1.0]"},
           {"per_process_memory_fraction:half", "is invalid"},
           {"large_segment_size_mb:10", "must be > 10"},
           {"segment_size_mb:19", "[20, 512]"},
           {"segment_size_mb:513", "[20, 512]"},
           {"base_addr_aligned_kb:17", "[0~16]"},
           {"page_size:2m", "Unsupported page_size value: 2m"},
           {"pinned_mem_register:", "is invalid"},
           {"roundup_power2_divisions:3", "divisions has to be power of 2"},
           {"roundup_power2_divisions:[3:2]", "intervals have to be power of 2"},
           {"roundup_power2_divisions:[4:2", "expected ']'"},
           {"roundup_power2_divisions:[", "is invalid"},
           {"expandable_segments:True,max_split_size_mb:64", "cannot be enabled with"},
           {"garbage_collection_threshold:0.5,expandable_segments:True", "cannot be enabled"}}) {
    EXPECT_THAT(ErrorOf(ConfigOf(kNpu, settings)), HasSubstr(error)) << settings;
  }
  EXPECT_THAT(ErrorOf(ConfigOf(kCuda, "page_size:1g")), HasSubstr("in CUDA allocator config"));
  EXPECT_THAT(ErrorOf(ConfigOf(kCuda, "backend:cudaMallocAsync")), HasSubstr("native only"));
}

TEST(AllocatorConfig, ComesFromEitherVariableButNotBoth) {
  const auto settings = [](const char* card) {
    return AllocatorSettingsFromEnvironment(Card::Load(card)->profile());
  };
  const ScopedVariable common("PYTORCH_ALLOC_CONF", "common");
  EXPECT_EQ(settings(kNpu).value(), "common");
  const ScopedVariable npu("PYTORCH_NPU_ALLOC_CONF", "npu");
  const ScopedVariable cuda("PYTORCH_CUDA_ALLOC_CONF", "cuda");
  EXPECT_THAT(ErrorOf(settings(kNpu)), HasSubstr("set only one"));
  EXPECT_EQ(settings(kCuda).value(), "cuda");
}

TEST(AllocatorConfig, IsReadAtTheCardsFirstUse) {
  const auto simulator = MakeSimulator();
  const ScopedVariable variable("PYTORCH_NPU_ALLOC_CONF", "colour:red");
  EXPECT_THAT(ErrorOf(simulator->Allocate(1, {})), HasSubstr("Unrecognized key"));
  variable.Set("page_size:1g");
  ASSERT_OK(simulator->Allocate(2 * kMiB, {}).status());
  EXPECT_EQ(simulator->progress().peak_reserved, kGiB);
}

}  // namespace
}  // namespace dryrun
