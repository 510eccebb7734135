tdsl_component(tdsl_frontend tdsl_passes tdsl m)

find_package(BISON 3.6 REQUIRED)
find_program(RE2C re2c REQUIRED)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/syntax)
file(MAKE_DIRECTORY ${generated})

bison_target(grammar syntax/grammar.y ${generated}/grammar.c DEFINES_FILE ${generated}/grammar.h)
add_custom_command(
  OUTPUT ${generated}/lexer.c
  COMMAND ${RE2C} -W --no-generation-date -o ${generated}/lexer.c ${CMAKE_CURRENT_SOURCE_DIR}/syntax/lexer.re
  DEPENDS syntax/lexer.re ${generated}/grammar.h
  VERBATIM)

file(GLOB prelude CONFIGURE_DEPENDS prelude/*.tdsl)
file(GLOB library CONFIGURE_DEPENDS library/*.tdsl)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS modules/*.tdsl)
add_custom_command(
  OUTPUT embedded.c
  COMMAND ${CMAKE_COMMAND} "-Dprelude=${prelude}" "-Dlibrary=${library}" "-Dmodules=${modules}"
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${prelude} ${library} ${modules}
  VERBATIM)

target_sources(tdsl_frontend PRIVATE ${generated}/grammar.c ${generated}/lexer.c ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
target_include_directories(tdsl_frontend PRIVATE ${PROJECT_BINARY_DIR})
