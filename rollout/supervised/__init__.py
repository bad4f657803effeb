"""The given examples of SFT and DPO, and how they become episodes without any sampling."""
