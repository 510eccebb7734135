# tdsl_add_library(<name> <file.tdsl>... [IMPORT_DIRECTORIES <directory>...] [BIND <file>] [OPTIONS <option>...])
#
# A static library of the files' exported functions. Linking it brings the runtime, and a header named after each file.
# The keywords are tdslc's -I, its --bind, and any other of its options.
cmake_policy(VERSION 3.20)

# Sets `result` to the processor that the project's compiler targets, as tdslc names it. CMAKE_SYSTEM_PROCESSOR is free
# text: a toolchain file may say arm64 or AMD64, or nothing.
function(tdsl_detect_processor result)
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  include(CheckSymbolExists)
  foreach(processor x86_64 aarch64 wasm32 arm)
    check_symbol_exists(__${processor}__ "" TDSL_TARGETS_${processor})
    if(TDSL_TARGETS_${processor})
      set(${result} ${processor} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "tdsl supports x86-64, AArch64, WebAssembly and Cortex-M, and the project's compiler targets none")
endfunction()

# Sets `result` to the --target for the project's compiler.
function(tdsl_detect_triple result)
  tdsl_detect_processor(processor)
  if(WIN32)
    set(${result} ${processor}-w64-mingw32 PARENT_SCOPE)
  elseif(processor STREQUAL wasm32)
    set(${result} wasm32-wasi PARENT_SCOPE)
  elseif(processor STREQUAL arm)
    set(${result} thumbv7em-none-eabihf PARENT_SCOPE)
  else()
    set(${result} ${processor}-linux-gnu PARENT_SCOPE)
  endif()
endfunction()

function(tdsl_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" BIND "IMPORT_DIRECTORIES;OPTIONS")
  if(NOT arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tdsl_add_library(${name}) needs a .tdsl file")
  endif()

  # Where only the runtime was built, as for another processor, the compiler is one that is installed.
  if(TARGET tdsl::tdslc)
    set(compiler $<TARGET_FILE:tdsl::tdslc>)
  else()
    find_program(TDSLC tdslc REQUIRED NO_CMAKE_FIND_ROOT_PATH)
    set(compiler ${TDSLC})
  endif()
  if(CMAKE_CROSSCOMPILING AND NOT arg_OPTIONS MATCHES "(^|;)--target")
    tdsl_detect_triple(triple)
    list(APPEND arg_OPTIONS --target ${triple})
  endif()
  foreach(path IN LISTS arg_IMPORT_DIRECTORIES)
    get_filename_component(path ${path} ABSOLUTE)
    list(APPEND arg_OPTIONS -I ${path})
  endforeach()
  if(DEFINED arg_BIND)
    get_filename_component(weights ${arg_BIND} ABSOLUTE)
    list(APPEND arg_OPTIONS --bind ${weights})
  else()
    set(weights)
  endif()

  set(directory ${CMAKE_CURRENT_BINARY_DIR}/${name}.tdsl.d)
  file(MAKE_DIRECTORY ${directory})
  add_library(${name} STATIC)
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    get_filename_component(stem ${source} NAME_WLE)
    get_filename_component(path ${source} ABSOLUTE)
    set(out ${directory}/${stem})
    # The depfile's targets are relative, because CMake can't parse Make's escapes of = and % in a parent directory.
    file(RELATIVE_PATH relative_out ${CMAKE_CURRENT_BINARY_DIR} ${out})
    add_custom_command(
      OUTPUT ${out}.o ${out}.h
      COMMAND ${compiler} ${path} -o ${relative_out}.o --header ${relative_out}.h -MD -MF ${out}.d ${arg_OPTIONS}
      DEPENDS ${path} ${weights} ${compiler}
      DEPFILE ${out}.d
      COMMENT "Compiling ${source}"
      VERBATIM)
    target_sources(${name} PRIVATE ${out}.o ${out}.h)
  endforeach()

  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  list(FILTER languages INCLUDE REGEX "^(C|CXX)$")
  list(GET languages 0 language)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE ${language})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${directory}>)
  target_link_libraries(${name} PUBLIC tdsl::tdsl)
endfunction()
