# Defines the GTest:: targets from the installed GoogleTest, or else from sources that it downloads.

# Debian packages GoogleMock separately, and find_package(GTest) succeeds without it.
find_path(MIXMLA_GMOCK_INCLUDE_DIR gmock/gmock.h HINTS ${GTest_ROOT} ${GTEST_ROOT}
          PATH_SUFFIXES include)
if(MIXMLA_GMOCK_INCLUDE_DIR)
  find_package(GTest REQUIRED)
  return()
endif()

if(EXISTS /etc/debian_version)
  set(googletest_source DOWNLOAD_COMMAND ${CMAKE_CURRENT_LIST_DIR}/download_googletest.sh
                        <SOURCE_DIR> SOURCE_SUBDIR usr/src/googletest)
else()
  set(googletest_source GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.18.0
                        GIT_SHALLOW ON)
endif()
message(STATUS "mixmla: GoogleTest is not installed, so it is built from downloaded sources")
include(FetchContent)
set(INSTALL_GTEST OFF)
set(CMAKE_POLICY_VERSION_MINIMUM 3.10) # Debian 12's version declares 3.5, which is deprecated.
FetchContent_Declare(googletest ${googletest_source} EXCLUDE_FROM_ALL SYSTEM)
FetchContent_MakeAvailable(googletest)
