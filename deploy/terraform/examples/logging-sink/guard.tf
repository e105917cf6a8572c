# Terraform deletes this first. Without it, a `destroy` that the module refuses
# would already have stopped the export of logs.
resource "terraform_data" "destroy_guard" {
  input = var.force_destroy

  provisioner "local-exec" {
    when    = destroy
    quiet   = true
    command = self.input ? "exit 0" : "echo Refusing to destroy. First apply force_destroy = true. && exit 1"
  }

  depends_on = [module.pushweir, google_pubsub_topic_iam_member.log_writer]
}
