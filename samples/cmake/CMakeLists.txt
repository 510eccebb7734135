cmake_minimum_required(VERSION 3.21)
project(clusters LANGUAGES CXX)

find_package(tdsl REQUIRED)
tdsl_add_library(kmeans kmeans.tdsl)

add_executable(clusters main.cpp)
target_compile_features(clusters PRIVATE cxx_std_17)
target_link_libraries(clusters PRIVATE kmeans)
