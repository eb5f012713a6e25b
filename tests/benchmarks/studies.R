# Usage: Rscript studies.R IN.csv OUT.json PACKAGE CALL. Fits CALL, which names its data `rows`, and
# writes the seconds, the version, the estimates, the groups' sds and a GAM's fitted values.
arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1], stringsAsFactors = TRUE)
package <- arguments[3]
suppressMessages(library(package, character.only = TRUE))
call <- str2lang(arguments[4])
if (package == "ordinal") {
  response <- all.vars(call[[2]])[1]
  rows[[response]] <- ordered(rows[[response]])
}
if ("district" %in% names(rows)) rows$district <- factor(rows$district)
if ("id" %in% names(rows)) rows$id <- factor(rows$id)
timed <- function() system.time(model <<- suppressMessages(eval(call)))[["elapsed"]]
seconds <- timed()
if (seconds < 1) seconds <- median(replicate(3, timed()))

estimates <- if (package == "lme4") fixef(model) else coef(model)
if (package == "mgcv") estimates <- c()
sds <- c()
if (package == "lme4" || inherits(model, "clmm")) {
  sds <- unlist(lapply(VarCorr(model), attr, "stddev"))
}
numbers <- function(x) paste0("[", paste(sprintf("%.10g", x), collapse = ","), "]")
cat(
  sprintf(
    '{"seconds": %g, "version": "%s", "names": [%s], "estimates": %s, "sds": %s, "fitted": %s}',
    seconds, format(packageVersion(package)), paste(sprintf('"%s"', names(estimates)), collapse = ","),
    numbers(estimates), numbers(sds), numbers(if (package == "mgcv") fitted(model))
  ),
  file = arguments[2]
)
