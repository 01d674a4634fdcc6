# Times an installed JMbayes2 or FastJM on a model of models.py, and prints one line of JSON.
# Usage: Rscript peers.R MODEL FOLDER
model <- commandArgs(TRUE)[1]
folder <- commandArgs(TRUE)[2]
on_pbc <- startsWith(model, "pbc")
path <- function(table) file.path(folder, paste0(if (on_pbc) "pbc" else model, "_", table, ".csv"))
visits <- read.csv(path("visits"), stringsAsFactors = TRUE)
subjects <- read.csv(path("subjects"), stringsAsFactors = TRUE)
if (!on_pbc) visits <- merge(visits, subjects[c("id", "x")])
visits <- visits[order(visits$id, visits[[if (on_pbc) "year" else "t"]]), ]
clock <- function() proc.time()[["elapsed"]]
report <- function(...) {
  values <- c(...)
  cat("\n{", paste0('"', names(values), '": ', values, collapse = ", "), "}\n")
  quit()
}

if (startsWith(model, "shared")) {
  suppressMessages(library(FastJM))
  subjects$code <- (subjects$status == "a") + 2 * (subjects$status == "b")
  jmcs(visits, subjects, long.formula = y ~ t + x, surv.formula = Surv(follow_up, code) ~ x + w,
       random = ~ t | id, control = jmcs_control(opt = "optim"))
  report(seconds = clock())
}

suppressMessages(library(JMbayes2))
line <- function(formula, random) {
  do.call(lme, list(fixed = formula, data = quote(visits), random = random, control = lmeControl(opt = "optim")))
}
if (on_pbc) {
  subjects$age <- subjects$age - mean(subjects$age) # JMbayes2 mixes far worse without this
  markers <- switch(model,
    pbc_three = lapply(c(log(bili) ~ year, albumin ~ year, log(protime) ~ year), line, ~ year | id),
    pbc_binary = list(line(log(bili) ~ year, ~ year | id),
      mixed_model(fixed = hepato ~ year, random = ~ 1 | id, data = visits, family = binomial())),
    list(line(log(bili) ~ year, ~ year | id)))
} else {
  markers <- list(line(y ~ t + x, ~ t | id))
}
if (grepl("^(recurrent|illness)", model)) {
  listed <- read.csv(path("events"))
  episodes <- function(id, start, stop, event, cause) {
    data.frame(id, start, stop, event = as.integer(event), cause, x = subjects$x[match(id, subjects$id)])
  }
  end <- subjects$follow_up
  dead <- subjects$status == "dead"
  if (startsWith(model, "recurrent")) {
    stops <- rbind(data.frame(id = listed$id, t = listed$t, event = 1), data.frame(id = subjects$id, t = end, event = 0))
    stops <- stops[order(stops$id, stops$t), ]
    starts <- ifelse(duplicated(stops$id), c(0, head(stops$t, -1)), 0)
    long <- rc_setup(episodes(stops$id, starts, stops$t, stops$event, 0)[-5], episodes(subjects$id, 0, end, dead, 0)[-5],
                     idVar = "id", statusVar = "event", startVar = "start", stopVar = "stop",
                     trm_censLevel = 0, nameStrata = "cause", nameStatus = "event")
  } else {
    onset <- listed$t[match(subjects$id, listed$id)]
    well <- pmin(onset, end, na.rm = TRUE)
    long <- rbind(episodes(subjects$id, 0, well, !is.na(onset), "ill"),
                  episodes(subjects$id, 0, well, dead & is.na(onset), "dead"),
                  episodes(subjects$id, onset, end, dead, "dead_ill")[!is.na(onset), ])
    long$cause <- factor(long$cause, unique(long$cause))
    long <- long[order(long$id, long$cause), ]
  }
} else {
  long <- crisk_setup(subjects, "status", if (on_pbc) "alive" else "censored", nameStrata = "cause")
}
subjects$ended <- as.integer(subjects$status != "alive")
events <- switch(model,
  recurrent1000 = , illness1000 = coxph(Surv(start, stop, event) ~ x:strata(cause), data = long),
  sim5000 = coxph(Surv(follow_up, status2) ~ (x + w):strata(cause), data = long),
  pbc_competing = coxph(Surv(years, status2) ~ (age + drug):strata(cause), data = long),
  coxph(Surv(years, ended) ~ age + drug, data = subjects))
links <- switch(model, recurrent1000 = , illness1000 = , sim5000 = ~ value(y):cause,
                pbc_square = ~ value(log(bili)) + poly2(value(log(bili))),
                pbc_competing = ~ value(log(bili)):cause)
# Much shorter runs than these understate its effective sample size.
total <- switch(model, pbc_binary = , recurrent1000 = , illness1000 = 10000L, sim5000 = 3000L, 15000L)
warm_up <- total %/% 7L
fit <- jm(events, markers, if (on_pbc) "year" else "t", functional_forms = links, n_iter = total,
          n_burnin = warm_up, n_chains = 2L, cores = 2L, parallel = "multicore",
          recurrent = if (model == "recurrent1000") "gap" else FALSE)
seconds <- clock()

lowest <- Inf
for (block in fit$mcmc[grepl("^betas", names(fit$mcmc)) | names(fit$mcmc) %in% c("sigmas", "gammas", "alphas", "D", "alphaF"[model == "recurrent1000"], "sigmaF"[model == "recurrent1000"])]) {
  draws <- simplify2array(lapply(block, as.matrix))
  lowest <- min(lowest, apply(draws, 2, posterior::ess_bulk))
}
sampling <- fit$running_time[["elapsed"]] * (total - warm_up) / total

predicting <- 0
if (model == "pbc_competing") {
  chosen <- head(subjects$id[subjects$years > 5], 100)
  at_risk <- transform(long[long$id %in% chosen, ], years = 5, status2 = 0, year = 0, bili = 1)
  known <- visits[visits$id %in% chosen & visits$year <= 5, ]
  began <- clock()
  predict(fit, list(newdataL = known, newdataE = at_risk), process = "event", times = c(6, 8, 10),
          n_samples = 200L, cores = 1L)
  predicting <- clock() - began
}
report(seconds = seconds, sampling = sampling, ess = lowest, predicting = predicting)
