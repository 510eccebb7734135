tdsl_component(tdsl_ir tdsl_support m)
