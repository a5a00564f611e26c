"""Files divided into shares, and predictions written as a folder of parts that a later run can finish."""
