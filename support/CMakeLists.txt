tdsl_component(tdsl_support pthread)
