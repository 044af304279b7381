"""One package for each storage driver, behind `volumes.driver.Driver`."""
