#include "tests/cpp/support.h"

namespace dryrun {
namespace {

TEST(Formats, StorageShapesFollowTorchNpu) {
  // Worked from the formulas of torch_npu's FormatHelper.cpp.
  struct Row {
    int id;
    int element_bytes;
    Shape shape;
    Shape storage;
  };
  for (const Row& row : std::vector<Row>{{29, 2, {1000, 4100}, {257, 63, 16, 16}},
                                         {29, 1, {1000, 4100}, {129, 63, 16, 32}},
                                         {29, 4, {5, 17, 33}, {5, 3, 2, 16, 16}},
                                         {29, 2, {100}, {100}},
                                         {50, 1, {17, 33}, {3, 2, 16, 16}},
                                         {51, 2, {17, 33}, {2, 2, 16, 32}},
                                         {52, 2, {17, 33}, {17, 2, 16, 2}},
                                         {53, 2, {17, 33}, {9, 2, 16, 4}},
                                         {3, 2, {8, 3, 224, 224}, {8, 1, 224, 224, 16}},
                                         {3, 4, {100}, {1, 7, 1, 1, 16}},
                                         {3, 4, {}, {1, 1, 1, 1, 16}},
                                         {4, 4, {64, 3, 7, 7}, {49, 4, 16, 16}},
                                         {4, 2, {40, 5, 3}, {45, 1, 16, 16}},
                                         {27, 2, {2, 20, 3, 4, 5}, {2, 3, 4, 5, 20}},
                                         {32, 2, {2, 20, 3, 4, 5}, {2, 3, 2, 4, 5, 16}},
                                         {33, 2, {40, 20, 3, 4, 5}, {120, 3, 16, 16}},
                                         {2, 2, {3, 5}, {3, 5}}}) {
    const Format format = FormatFromId(row.id).value();
    EXPECT_EQ(StorageShape(format, row.shape, row.element_bytes).value(), row.storage) << row.id;
  }
}

TEST(Formats, RefuseAWrongRankOrAnIdWithNoFormula) {
  for (const Format format : {Format::kNHWC, Format::kNCDHW, Format::kFractalZ3D}) {
    EXPECT_THAT(ErrorOf(StorageShape(format, {2, 2}, 2)), HasSubstr("dimensions, but got 2"));
  }
  EXPECT_THAT(ErrorOf(StorageShape(Format::kFractalZ, {1, 1, 1, 1, 1}, 2)), HasSubstr("at most 4"));
  for (const int id : {-1, 12, 16, 35, 47, 54, 256 + 29}) EXPECT_FALSE(FormatFromId(id).ok()) << id;
}

TEST(Formats, TheBaseFormatFollowsTheRank) {
  EXPECT_EQ(BaseFormat(3), Format::kND);
  EXPECT_EQ(BaseFormat(4), Format::kNCHW);
  EXPECT_EQ(BaseFormat(5), Format::kNCDHW);
  EXPECT_FALSE(IsInternal(Format::kNCDHW));
  EXPECT_TRUE(IsInternal(Format::kFractalNZ4));
}

}  // namespace
}  // namespace dryrun
