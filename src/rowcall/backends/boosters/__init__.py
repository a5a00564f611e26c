"""Boosted trees: XGBoost, LightGBM and CatBoost. Each library is imported when one of its models is named."""
