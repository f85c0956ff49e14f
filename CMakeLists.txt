# Builds the wheel, so that `pip install` needs neither Bazel nor Java. The PyTorch device is not
# built here: it must match the user's PyTorch, so its sources ship and compile on first use.
cmake_minimum_required(VERSION 3.21)
project(npu_dryrun LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG -fno-semantic-interposition")

find_package(absl QUIET)
find_package(Protobuf QUIET)
find_path(STACKTRACE_INCLUDE_DIR boost/stacktrace.hpp)
if(NOT absl_FOUND OR NOT Protobuf_PROTOC_EXECUTABLE OR NOT STACKTRACE_INCLUDE_DIR)
  message(FATAL_ERROR "npu-dryrun needs Abseil, protobuf and Boost.Stacktrace. On Debian or Ubuntu: "
    "apt-get install libabsl-dev libprotobuf-dev protobuf-compiler libboost-stacktrace-dev")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS tracing/*.cc simulator/*.cc tensor/*.cc)
file(GLOB protos CONFIGURE_DEPENDS tracing/*.proto simulator/*.proto)
add_library(dryrun SHARED ${sources})
protobuf_generate(TARGET dryrun PROTOS ${protos})
target_include_directories(dryrun PUBLIC . ${CMAKE_BINARY_DIR} ${STACKTRACE_INCLUDE_DIR})
target_link_libraries(dryrun
  PUBLIC absl::btree absl::flat_hash_map absl::flat_hash_set absl::node_hash_map absl::statusor
         absl::str_format protobuf::libprotobuf
  PRIVATE backtrace ${CMAKE_DL_LIBS})
set_target_properties(dryrun PROPERTIES INSTALL_RPATH "$ORIGIN")

file(GLOB cards CONFIGURE_DEPENDS simulator/cards/*.textproto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cards})
foreach(card_file ${cards})
  file(READ ${card_file} text)
  string(APPEND catalogue "${text}")
endforeach()
file(CONFIGURE OUTPUT simulator/cards.inc CONTENT "R\"cards(@catalogue@)cards\"\n" @ONLY)

file(GLOB module_sources CONFIGURE_DEPENDS bindings/python/*.cc bindings/mindspore/*.cc)
pybind11_add_module(_core NO_EXTRAS ${module_sources})
target_link_libraries(_core PRIVATE dryrun)
# Abseil and protobuf travel with the wheel and load privately, because the frameworks bring their
# own. An old-style RPATH also covers the libraries that they need in turn.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/_native/lib")
foreach(target _core dryrun)
  target_link_options(${target} PRIVATE -Wl,--disable-new-dtags)
endforeach()

# With CMAKE_UNITY_BUILD, which the wheel sets, each folder compiles as one file.
set_target_properties(_core dryrun PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${sources} ${module_sources})
  file(RELATIVE_PATH relative ${CMAKE_SOURCE_DIR} ${source})
  string(REGEX MATCH "^[a-z]+" folder ${relative})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()

install(TARGETS _core DESTINATION dryrun)
install(TARGETS dryrun RUNTIME_DEPENDENCY_SET bundled DESTINATION dryrun/_native/lib)
install(RUNTIME_DEPENDENCY_SET bundled
  PRE_INCLUDE_REGEXES absl protobuf PRE_EXCLUDE_REGEXES ".*" DESTINATION dryrun/_native/lib)
find_path(ABSL_HEADER_DIR absl/base/config.h REQUIRED)
install(DIRECTORY tracing simulator tensor ${ABSL_HEADER_DIR}/absl DESTINATION dryrun/_native/src
  FILES_MATCHING PATTERN *.h PATTERN *.inc)
install(DIRECTORY bindings/torch DESTINATION dryrun/_native/src/bindings)
