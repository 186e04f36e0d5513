# Builds the C library with Cargo, and installs it for find_package(anyccl) and pkg-config.
cmake_minimum_required(VERSION 3.19)
get_filename_component(source "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
file(STRINGS "${source}/Cargo.toml" version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(anyccl VERSION ${version} LANGUAGES C)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" REQUIRED)
set(ANYCCL_TARGET_DIR "${CMAKE_CURRENT_BINARY_DIR}/target" CACHE PATH "Where Cargo builds")
if(CMAKE_BUILD_TYPE STREQUAL "Debug")
  set(profile dev)
  set(built "${ANYCCL_TARGET_DIR}/debug")
else()
  set(profile release)
  set(built "${ANYCCL_TARGET_DIR}/release")
endif()
set(shared ${CMAKE_SHARED_LIBRARY_PREFIX}anyccl${CMAKE_SHARED_LIBRARY_SUFFIX})
set(static ${CMAKE_STATIC_LIBRARY_PREFIX}anyccl${CMAKE_STATIC_LIBRARY_SUFFIX})
# What Rust's standard library needs.
set(system_libraries -lpthread -ldl -lm -lrt -lutil)

add_custom_target(libraries ALL
  COMMAND "${CARGO}" build --locked --package anyccl-c --profile ${profile} --target-dir "${ANYCCL_TARGET_DIR}"
  WORKING_DIRECTORY "${source}"
  USES_TERMINAL VERBATIM)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/anyccl)
configure_package_config_file(anycclConfig.cmake.in anycclConfig.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(anycclConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
# Relative, so that the installed tree can be moved.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN system_libraries " " system_flags)
configure_file(anyccl.pc.in anyccl.pc @ONLY)

install(FILES "${source}/bindings/c/include/anyccl.h" TYPE INCLUDE)
install(PROGRAMS "${built}/${shared}" TYPE LIB)
install(FILES "${built}/${static}" TYPE LIB)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/anycclConfig.cmake" "${CMAKE_CURRENT_BINARY_DIR}/anycclConfigVersion.cmake"
  DESTINATION ${package_dir})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/anyccl.pc" DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
