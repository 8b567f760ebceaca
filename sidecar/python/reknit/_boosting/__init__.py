"""What training with LightGBM and with XGBoost have in common."""
