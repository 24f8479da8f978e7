"""Operations on boxes, tensors and devices that are independent of any detector."""
