# Times an installed lcmm on the model of structures.py, from 30 starts on two cores.
# Usage: Rscript classes.R PAQUID.csv CLASSES
suppressMessages({library(lcmm); library(survival)})
visits <- read.csv(commandArgs(TRUE)[1])
visits <- visits[with(visits, age_init < agedem & age <= agedem & !is.na(IST)), ]
visits[c("t", "entry", "end")] <- (visits[c("age", "age_init", "agedem")] - 65) / 10
model <- quote(Jointlcmm(IST ~ t + CEP, random = ~ t, survival = Surv(entry, end, dem) ~ CEP + male,
                         hazard = "Weibull", subject = "ID", data = visits, verbose = FALSE))
set.seed(1)
seconds <- system.time({
  single <- eval(model)
  model$mixture <- quote(~ t)
  model$ng <- as.integer(commandArgs(TRUE)[2])
  best <- eval(bquote(gridsearch(.(model), rep = 30, maxiter = 15, minit = single, cl = 2)))
})[["elapsed"]]
cat(sprintf("%.3f in %.1f s\n", best$loglik, seconds))
