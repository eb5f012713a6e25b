# Usage: Rscript insteval.R FILE.csv PACKAGE. Prints the seconds taken and the two sds.
arguments <- commandArgs(trailingOnly = TRUE)
ratings <- read.csv(arguments[1])
fit <- getExportedValue(arguments[2], c(glmmTMB = "glmmTMB", lme4 = "glmer")[[arguments[2]]])
seconds <- system.time(
  model <- fit(good ~ service + (1 | s) + (1 | d), ratings, family = binomial)
)[["elapsed"]]
variances <- nlme::VarCorr(model)
if (arguments[2] == "glmmTMB") variances <- variances$cond
cat(seconds, sqrt(variances$s[1]), sqrt(variances$d[1]), "\n")
