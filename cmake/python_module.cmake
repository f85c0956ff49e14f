# The native parts of the wheel. The PyTorch device is not built here: it must match the user's
# PyTorch, so its sources ship and are compiled at first use.
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_core NO_EXTRAS)
dryrun_add_sources(_core bindings/python/*.cc bindings/mindspore/*.cc)
target_link_libraries(_core PRIVATE dryrun ${CMAKE_DL_LIBS})
# An old-style RPATH wins over LD_LIBRARY_PATH, where another build of the library might be.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/_native/lib")
target_link_options(_core PRIVATE -Wl,--disable-new-dtags)

# Every process of a job loads this, so it depends on the C library alone.
add_library(dryrun_preload MODULE)
dryrun_add_sources(dryrun_preload bindings/preload/*.cc)
target_compile_features(dryrun_preload PRIVATE cxx_std_20)
target_include_directories(dryrun_preload PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(dryrun_preload PRIVATE
  -fno-exceptions -fno-threadsafe-statics -fvisibility=hidden -fvisibility-inlines-hidden)
target_link_libraries(dryrun_preload PRIVATE ${CMAKE_DL_LIBS})
target_link_options(dryrun_preload PRIVATE -Wl,--as-needed)

install(TARGETS dryrun_preload DESTINATION dryrun/_native/preload)
install(TARGETS _core DESTINATION dryrun)
# The device links with this library alone, and reaches Abseil through it.
install(TARGETS dryrun DESTINATION dryrun/_native/lib)

get_target_property(absl_include_dirs absl::config INTERFACE_INCLUDE_DIRECTORIES)
find_path(ABSL_HEADER_DIR absl/base/config.h HINTS ${absl_include_dirs} REQUIRED)
install(DIRECTORY tracing simulator tensor ${ABSL_HEADER_DIR}/absl DESTINATION dryrun/_native/src
  FILES_MATCHING PATTERN *.h PATTERN *.inc)
install(DIRECTORY bindings/torch DESTINATION dryrun/_native/src/bindings)
