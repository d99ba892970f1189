# cmake -S . -B build && cmake --build build
cmake_minimum_required(VERSION 3.16)
{% if not plan.on_host %}
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc CACHE FILEPATH "The cross compiler")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
{% endif %}
project({{ name }}_example C{{ "" if plan.on_host else " ASM" }})
add_compile_options(-O2 -Wall -Wextra{{ "" if plan.on_host else " -mcpu=%s -mthumb" % options.target }})

# These three lines are all that your own project needs.
set({{ NAME }}_FOLDER "${CMAKE_CURRENT_LIST_DIR}/..")
add_library({{ name }}_classifier STATIC{% for file in sources %} "${{ '{' }}{{ NAME }}_FOLDER}/{{ file }}"{% endfor %})
target_include_directories({{ name }}_classifier PUBLIC "${{ '{' }}{{ NAME }}_FOLDER}")

{% if plan.on_host %}
add_executable(example main.c)
{% else %}
add_executable(example main.c startup.c)
set_target_properties(example PROPERTIES SUFFIX .elf)
target_link_options(example PRIVATE -mcpu={{ options.target }} -mthumb -nostartfiles
                    "-T${{ '{' }}{{ NAME }}_FOLDER}/link.ld" -Wl,--entry=reset)
{% endif %}
target_link_libraries(example {{ name }}_classifier)
