terraform {
  # Validations that read other variables.
  required_version = ">= 1.9"

  required_providers {
    # 7.33 is the version that deploy/tests runs.
    google = {
      source  = "hashicorp/google"
      version = ">= 7.33, < 9"
    }
    # For google_project_service_identity alone.
    google-beta = {
      source  = "hashicorp/google-beta"
      version = ">= 7.33, < 9"
    }
  }
}
