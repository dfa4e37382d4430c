# The fields of kernwerk.Reading, for tasks whose `data` is a plain mapping. null means "infer it".
data:
  missing: []
  sep: null
  decimal: null
  thousands: null
  encoding: null
  header: null
  skip: null
  units: null
  footer: null
  sheet: null
  dayfirst: null
  yearfirst: null
  timezone: null
  percent: null
