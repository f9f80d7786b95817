# Installs the library, its headers and the config files for find_package(mixmla).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/mixmla)
configure_package_config_file(cmake/mixmlaConfig.cmake.in mixmlaConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(mixmlaConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS mixmla EXPORT mixmlaTargets FILE_SET HEADERS)
install(EXPORT mixmlaTargets NAMESPACE mixmla:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/mixmlaConfig.cmake
              ${PROJECT_BINARY_DIR}/mixmlaConfigVersion.cmake DESTINATION ${package_dir})
