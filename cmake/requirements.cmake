# Finds the compiler and the libraries, or stops with the one command that installs all that is missing.
include(CheckIncludeFileCXX)
include(CheckLanguage)

set(apt_packages "")
set(dnf_packages "")
macro(dryrun_require found apt dnf)
  if(NOT ${found})
    string(APPEND apt_packages " ${apt}")
    string(APPEND dnf_packages " ${dnf}")
  endif()
endmacro()

check_language(CXX)
dryrun_require(CMAKE_CXX_COMPILER g++ gcc-c++)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
    message(FATAL_ERROR "npu-dryrun needs g++ 11 or later, and ${CMAKE_CXX_COMPILER} is "
      "${CMAKE_CXX_COMPILER_VERSION}. Install a newer one and name it in the variable CXX.")
  endif()
  find_package(absl CONFIG QUIET)
  # From release 22 on, only protobuf's own package file knows what protobuf links with.
  find_package(Protobuf CONFIG QUIET)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf MODULE QUIET)
  endif()
  find_path(DRYRUN_BOOST_INCLUDE_DIR boost/stacktrace.hpp)
  check_include_file_cxx(backtrace.h DRYRUN_HAS_LIBBACKTRACE)
else()
  # Look again next time.
  unset(CMAKE_CXX_COMPILER CACHE)
endif()

if((absl_VERSION AND absl_VERSION VERSION_LESS 20220623)
   OR (Protobuf_FOUND AND Protobuf_VERSION VERSION_LESS 3.15))
  message(FATAL_ERROR "npu-dryrun needs Abseil 20220623 and protobuf 3.15, or later ones, and found "
    "'${absl_VERSION}' and '${Protobuf_VERSION}'. In a checkout, `make wheel` builds a wheel without "
    "them. For the C++ library, name a folder with newer ones in CMAKE_PREFIX_PATH.")
endif()

set(has_protoc OFF)
if(TARGET protobuf::protoc)
  set(has_protoc ON)
endif()
dryrun_require(absl_FOUND libabsl-dev abseil-cpp-devel)
dryrun_require(Protobuf_FOUND libprotobuf-dev protobuf-devel)
dryrun_require(has_protoc protobuf-compiler protobuf-compiler)
dryrun_require(DRYRUN_BOOST_INCLUDE_DIR libboost-dev boost-devel)

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(python_headers python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}-dev)
  find_package(Python QUIET COMPONENTS Interpreter Development.Module)
  dryrun_require(Python_FOUND ${python_headers} python3-devel)
endif()

if(apt_packages)
  message(FATAL_ERROR "npu-dryrun cannot be built until some system packages are installed.\n"
    "  Debian, Ubuntu:     apt-get install${apt_packages}\n"
    "  openEuler, Fedora:  dnf install${dnf_packages}\n"
    "Ubuntu 22.04's and openEuler 22.03's libraries are too old. There, and on any other system, "
    "`make wheel` in a checkout builds a wheel without these packages.")
endif()
