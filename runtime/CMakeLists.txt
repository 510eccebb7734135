# libtdsl. Each source is an object of its own, so a program links only the jobs that it uses.
if(CMAKE_SYSTEM_NAME MATCHES "^(Linux|Windows)$")
  string(TOLOWER ${CMAKE_SYSTEM_NAME} default_platform)
else()
  set(default_platform minimal)
endif()
set(TDSL_PLATFORM ${default_platform} CACHE STRING "The runtime's platform layer: linux, windows or minimal")
file(GLOB sources CONFIGURE_DEPENDS *.c platform/${TDSL_PLATFORM}/*.c)
if(NOT TDSL_PLATFORM STREQUAL linux)
  list(FILTER sources EXCLUDE REGEX "/(cuda_[a-z_]*|device)[.]c$")
  list(APPEND sources platform/no_cuda.c)
endif()
if(TDSL_PLATFORM STREQUAL minimal)
  list(FILTER sources EXCLUDE REGEX "/runtime/(launch|pool|share|shared_pool)[.]c$")
endif()
option(TDSL_HAS_HEAP "Let the runtime call malloc()" ON)
if(NOT TDSL_HAS_HEAP)
  list(FILTER sources EXCLUDE REGEX "/platform/[a-z]*/memory[.]c$")
  list(APPEND sources platform/no_heap.c)
endif()
add_library(tdsl STATIC ${sources})
add_library(tdsl::tdsl ALIAS tdsl)
string(COMPARE NOTEQUAL ${CMAKE_SYSTEM_NAME} Generic is_position_independent)
set_target_properties(tdsl PROPERTIES
  POSITION_INDEPENDENT_CODE ${is_position_independent}
  C_VISIBILITY_PRESET hidden
  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
string(TOUPPER TDSL_PLATFORM_${TDSL_PLATFORM} platform_macro)
target_compile_definitions(tdsl PRIVATE _GNU_SOURCE ${platform_macro})
if(MINGW)
  target_compile_definitions(tdsl PRIVATE __USE_MINGW_ANSI_STDIO=1 _WIN32_WINNT=0x0602) # ISO C's printf(); Windows 8
endif()
set(linux_libraries pthread ${CMAKE_DL_LIBS})
set(windows_libraries synchronization)
target_link_libraries(tdsl PUBLIC m ${${TDSL_PLATFORM}_libraries})

# One object without these switches off IBT and shadow stacks, or BTI and PAC, for the whole program that links it.
# A compiler accepts only the one for its target.
include(CheckCCompilerFlag)
check_c_compiler_flag(-fcf-protection=full TDSL_HAS_CF_PROTECTION)
check_c_compiler_flag(-mbranch-protection=standard TDSL_HAS_BRANCH_PROTECTION)
target_compile_options(tdsl PRIVATE
  $<$<BOOL:${TDSL_HAS_CF_PROTECTION}>:-fcf-protection=full>
  $<$<BOOL:${TDSL_HAS_BRANCH_PROTECTION}>:-mbranch-protection=standard>)

# Users get <tdsl.h> and none of the private headers beside it, from a build as from an install.
configure_file(tdsl.h ${PROJECT_BINARY_DIR}/include/tdsl.h COPYONLY)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h PATHS /usr/include /usr/local/include REQUIRED NO_CMAKE_FIND_ROOT_PATH)
# Its directory may be /usr/include, whose other headers a cross compiler must not see.
configure_file(${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h include/dlpack/dlpack.h COPYONLY)
target_include_directories(tdsl
  PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  PRIVATE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/include)
