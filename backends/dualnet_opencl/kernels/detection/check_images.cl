// Each region must name an image of the batch.
KERNEL(check_images) {
    if (get_global_id(0) >= n.items) return;
    long image = images_load(get_global_id(0));
    if (image < 0 || image >= n.batch) fail();
}
