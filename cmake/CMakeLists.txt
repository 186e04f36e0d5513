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
set(ANYCCL_RUST_TARGET "" CACHE STRING "Rust's name for the system to build for, if it is not Cargo's default")
if(CMAKE_BUILD_TYPE STREQUAL "Debug")
  set(profile dev)
  set(built "${ANYCCL_TARGET_DIR}/${ANYCCL_RUST_TARGET}/debug")
else()
  set(profile release)
  set(built "${ANYCCL_TARGET_DIR}/${ANYCCL_RUST_TARGET}/release")
endif()
if(ANYCCL_RUST_TARGET)
  set(target_option --target ${ANYCCL_RUST_TARGET})
endif()

# These are the files that Cargo makes, and the system libraries that the static library needs.
set(static ${CMAKE_STATIC_LIBRARY_PREFIX}anyccl${CMAKE_STATIC_LIBRARY_SUFFIX})
if(WIN32)
  set(shared anyccl.dll)
  set(shared_dir ${CMAKE_INSTALL_BINDIR})
  set(import ${CMAKE_STATIC_LIBRARY_PREFIX}anyccl.dll${CMAKE_STATIC_LIBRARY_SUFFIX})
  set(system_libraries advapi32 bcrypt dbghelp iphlpapi ntdll userenv ws2_32)
else()
  set(shared libanyccl${CMAKE_SHARED_LIBRARY_SUFFIX})
  set(shared_dir ${CMAKE_INSTALL_LIBDIR})
  if(APPLE)
    set(system_libraries iconv)
  else()
    set(system_libraries pthread dl m rt util)
  endif()
endif()

add_custom_target(libraries ALL
  COMMAND "${CARGO}" build --locked --package anyccl-c --profile ${profile} --target-dir "${ANYCCL_TARGET_DIR}"
    ${target_option}
  WORKING_DIRECTORY "${source}"
  USES_TERMINAL VERBATIM)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/anyccl)
configure_package_config_file(anycclConfig.cmake.in anycclConfig.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR shared_dir)
write_basic_package_version_file(anycclConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
# The path is relative, so that the installed tree can be moved.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(JOIN system_libraries " -l" system_flags)
configure_file(anyccl.pc.in anyccl.pc @ONLY)

install(FILES "${source}/bindings/c/include/anyccl.h" TYPE INCLUDE)
install(PROGRAMS "${built}/${shared}" DESTINATION ${shared_dir})
if(WIN32)
  install(FILES "${built}/${import}" TYPE LIB)
endif()
install(FILES "${built}/${static}" TYPE LIB)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/anycclConfig.cmake" "${CMAKE_CURRENT_BINARY_DIR}/anycclConfigVersion.cmake"
  DESTINATION ${package_dir})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/anyccl.pc" DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
