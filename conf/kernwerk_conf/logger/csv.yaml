# Lightning's CSVLogger, into csv/metrics.csv of the run folder.
_name_: csv
