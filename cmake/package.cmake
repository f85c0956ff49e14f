# Installs the library, its headers, and the files that find_package(dryrun) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Folders named tensor/ or testing/ are too general to stand directly in include/.
set(headers ${CMAKE_INSTALL_INCLUDEDIR}/dryrun)
install(TARGETS dryrun EXPORT dryrun INCLUDES DESTINATION ${headers})
install(DIRECTORY simulator tensor testing tracing
                  ${PROJECT_BINARY_DIR}/simulator ${PROJECT_BINARY_DIR}/tracing
  DESTINATION ${headers} FILES_MATCHING PATTERN *.h)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/dryrun)
install(EXPORT dryrun NAMESPACE dryrun:: FILE dryrun-targets.cmake DESTINATION ${package})
write_basic_package_version_file(dryrun-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/dryrun-config.cmake ${PROJECT_BINARY_DIR}/dryrun-config-version.cmake
  DESTINATION ${package})
