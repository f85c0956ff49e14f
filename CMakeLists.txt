# Builds the C++ library, for `cmake --install` or as a part of another project. Under pip it builds
# the Python module too, so that `pip install` needs neither Bazel nor Java.
cmake_minimum_required(VERSION 3.21)
project(npu_dryrun VERSION 0.1.0 LANGUAGES NONE)

option(DRYRUN_BUILD_TESTS "Build the core's tests, which are otherwise run with Bazel" OFF)
option(DRYRUN_INSTALL "Install the C++ library and its CMake package" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT DEFINED ENV{CMAKE_BUILD_TYPE})
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
include(cmake/requirements.cmake)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG -fno-semantic-interposition")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# Adds the source files that match the patterns. Each top folder compiles as one file, because the
# libraries' headers cost more to compile than the code that uses them.
function(dryrun_add_sources target)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${ARGN})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    string(REGEX MATCH "^[a-z]+" folder ${source})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

add_library(dryrun SHARED)
add_library(dryrun::dryrun ALIAS dryrun)
dryrun_add_sources(dryrun tracing/*.cc simulator/*.cc tensor/*.cc)
target_compile_features(dryrun PUBLIC cxx_std_20)
target_include_directories(dryrun
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}>)
target_include_directories(dryrun SYSTEM PRIVATE ${DRYRUN_BOOST_INCLUDE_DIR})
target_link_libraries(dryrun
  PUBLIC absl::btree absl::flat_hash_map absl::flat_hash_set absl::node_hash_map absl::statusor
         absl::str_format protobuf::libprotobuf
  PRIVATE $<$<BOOL:${DRYRUN_HAS_LIBBACKTRACE}>:backtrace> ${CMAKE_DL_LIBS})

file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  tracing/*.proto simulator/*.proto)
foreach(proto ${protos})
  string(REGEX REPLACE "proto$" pb stem ${PROJECT_BINARY_DIR}/${proto})
  add_custom_command(OUTPUT ${stem}.cc ${stem}.h
    COMMAND protobuf::protoc --experimental_allow_proto3_optional --cpp_out=${PROJECT_BINARY_DIR}
            ${proto}
    DEPENDS ${protos} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
  target_sources(dryrun PRIVATE ${stem}.cc)
endforeach()

# Embeds the files of a folder, as the text that `function` returns.
function(dryrun_embed folder function)
  file(GLOB files CONFIGURE_DEPENDS simulator/${folder}/*.textproto)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(all "")
  foreach(path ${files})
    file(READ ${path} text)
    string(APPEND all "${text}")
  endforeach()
  file(CONFIGURE OUTPUT simulator/${folder}_text.cc @ONLY CONTENT
    "namespace dryrun { const char* @function@() { return R\"data(@all@)data\"; } }\n")
  target_sources(dryrun PRIVATE ${PROJECT_BINARY_DIR}/simulator/${folder}_text.cc)
endfunction()
dryrun_embed(cards CardsText)
dryrun_embed(records RecordsText)

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  include(cmake/python_module.cmake)
elseif(DRYRUN_INSTALL)
  include(cmake/package.cmake)
endif()

if(DRYRUN_BUILD_TESTS)
  find_package(GTest CONFIG REQUIRED)
  enable_testing()
  add_executable(core_tests)
  dryrun_add_sources(core_tests tests/cpp/*_test.cc)
  # Line tables let a host-read warning name its source line.
  target_compile_options(core_tests PRIVATE -g1)
  target_link_libraries(core_tests PRIVATE dryrun GTest::gmock GTest::gtest_main)
  add_test(NAME core_tests COMMAND core_tests)
endif()
