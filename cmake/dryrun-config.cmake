# Read by find_package(dryrun). Defines the target dryrun::dryrun.
include(CMakeFindDependencyMacro)

find_dependency(absl CONFIG)
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/dryrun-targets.cmake)
