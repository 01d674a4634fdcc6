def refuse_fixed_on_learned(design, priors): pass
