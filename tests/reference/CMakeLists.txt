# The operation reference is generated, and must agree with the library.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME reference COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/scripts/document_operations.py --check)
