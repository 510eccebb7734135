# LLVM's own CMake package needs a C++ compiler and the headers of all that LLVM can use, so ask llvm-config instead.
find_program(LLVM_CONFIG REQUIRED NAMES llvm-config-22 llvm-config-21 llvm-config-20 llvm-config-19 llvm-config)
option(TDSL_STATIC_LLVM "Link LLVM into tdslc, which then starts sooner" ON)

function(query_llvm_config output_variable)
  execute_process(COMMAND ${LLVM_CONFIG} ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(output UNIX_COMMAND "${output}")
  set(${output_variable} ${output} PARENT_SCOPE)
endfunction()

query_llvm_config(llvm_version --version)
if(llvm_version VERSION_LESS 19)
  message(FATAL_ERROR "tdsl needs LLVM 19 or newer, and ${LLVM_CONFIG} is ${llvm_version}. Set LLVM_CONFIG to another.")
endif()
query_llvm_config(llvm_includes --includedir)

tdsl_component(tdsl_llvm tdsl_ir tdsl pthread ${CMAKE_DL_LIBS})
target_include_directories(tdsl_llvm SYSTEM PRIVATE ${llvm_includes})

# A program links one of these two beside tdsl_llvm. Tests take the shared one, which links far faster.
query_llvm_config(llvm_shared --link-shared --libfiles)
# Debian's LLVM directory has only a link to the library, through which dpkg-shlibdeps finds no package to depend on.
file(REAL_PATH ${llvm_shared} llvm_shared)
add_library(llvm_shared INTERFACE)
target_link_libraries(llvm_shared INTERFACE ${llvm_shared})
if(TDSL_STATIC_LLVM)
  query_llvm_config(llvm_static --link-static --libfiles x86codegen aarch64codegen armcodegen webassemblycodegen)
  add_library(llvm_static INTERFACE)
  target_link_libraries(llvm_static INTERFACE ${llvm_static} z zstd stdc++ m)
  # An LLVM that doesn't come with the system may keep its own versions of those beside it.
  query_llvm_config(llvm_library_directory --libdir)
  target_link_directories(llvm_static INTERFACE ${llvm_library_directory})
endif()
